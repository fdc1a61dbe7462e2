from array import array

from rollout.engine.client.input_processor import Job
from rollout.engine.client.router import Router

REPLICAS = "ab"
SYSTEM = list(range(100))


def job(tokens, n=1, scoring=False):
    prompt = array("i", tokens)
    return Job(prompt, prompt.tobytes(), None, len(prompt) + 10, [None] * n, scoring, None)


def place(router, jobs, alive=REPLICAS):
    return router.place(jobs, {REPLICAS.index(name): 0 for name in alive})


def serve(router, jobs, alive=REPLICAS):
    """Where the jobs of one call go."""
    places = place(router, jobs, alive)
    for each, replica in zip(jobs, places, strict=True):
        router.release(each, replica)
    return "".join(REPLICAS[replica] for replica in places)


def test_every_sample_s_later_turns_follow_it_whatever_the_load():
    router = Router(2)
    assert serve(router, [job([0], n=9), job([0, 0], n=2), job([0, 0])]) == "abb"
    turns = [[0, 0, i] for i in range(3)]
    assert serve(router, [job(turn) for turn in turns]) == "bbb"
    assert serve(router, [job([*turn, 5, 6]) for turn in turns]) == "bbb"


def test_a_common_beginning_does_not_draw_all_work_to_one_replica():
    router = Router(2)
    serve(router, [job(SYSTEM)])
    for first in (0, 10):
        assert serve(router, [job([*SYSTEM, first + i]) for i in range(6)]) == "ababab"


def test_a_prompt_that_comes_again_is_placed_by_load():
    router = Router(2)
    assert serve(router, [job([i]) for i in range(4)]) == "abab"
    assert serve(router, [job([1]), job([3])]) == "ab"


def test_scoring_neither_follows_nor_uses_up_a_turn():
    router = Router(2)
    serve(router, [job([1]), job([2])])
    assert serve(router, [job([2, 3], scoring=True)]) == "a"
    assert serve(router, [job([2, 3, 4])]) == "b"


def test_nothing_follows_to_a_dead_replica():
    router = Router(2)
    serve(router, [job([1])])
    assert place(router, [job([7])]) == [0]
    assert serve(router, [job([1, 2]), job([7])], alive=["b"]) == "bb"
    router.release(job([7]), 0)


def test_the_oldest_prompts_are_forgotten(monkeypatch):
    monkeypatch.setattr("rollout.engine.client.router.REMEMBERED_PROMPTS", 2)
    router = Router(2)
    serve(router, [job([i]) for i in range(3)], alive=["b"])
    assert serve(router, [job([0, 9])]) == "a"
    assert serve(router, [job([2, 9])]) == "b"


def test_the_largest_groups_are_placed_first():
    assert serve(Router(2), [job([1]), job([2]), job([3]), job([3])]) == "bbaa"


def test_the_load_from_other_handles_counts():
    assert Router(2).place([job([i]) for i in range(4)], {0: 30, 1: 0}) == [1, 1, 1, 0]


def test_nothing_follows_a_job_to_where_it_was_not_answered():
    router = Router(2)
    place(router, [job([1])], alive="b")
    router.release(job([1]), 1, answered=False)
    assert serve(router, [job([1, 2])]) == "a"


def test_a_repeated_prompt_counts_once_and_no_load_is_left_over():
    router = Router(2)
    assert serve(router, [job(SYSTEM)] * 3 + [job([1], n=14), job([2])]) == "bbbab"
    place(router, [job(SYSTEM)], alive="a")
    serve(router, [job(SYSTEM)], alive="b")
    router.release(job(SYSTEM), 0)
    assert router._load == [0, 0]
