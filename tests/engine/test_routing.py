from array import array

from rollout.engine.jobs import Job
from rollout.engine.routing import Router

REPLICAS = ("a", "b")
SYSTEM = list(range(100))


def job(tokens, n=1, scoring=False):
    prompt = array("i", tokens)
    return Job(prompt, prompt.tobytes(), None, len(prompt) + 10, [None] * n, scoring, None)


def serve(router, jobs, alive=REPLICAS):
    """Where the jobs of one call go."""
    places = [router.place(each, alive) for each in jobs]
    for each, place in zip(jobs, places, strict=True):
        router.release(each, place)
    return "".join(places)


def test_every_sample_s_later_turns_follow_it_whatever_the_load():
    router = Router(REPLICAS)
    assert serve(router, [job([0]), job([0, 0], n=2), job([0, 0])]) == "abb"
    turns = [[0, 0, i] for i in range(3)]
    assert serve(router, [job(turn) for turn in turns]) == "bbb"
    assert serve(router, [job([*turn, 5, 6]) for turn in turns]) == "bbb"


def test_a_common_beginning_does_not_draw_all_work_to_one_replica():
    router = Router(REPLICAS)
    serve(router, [job(SYSTEM)])
    for first in (0, 10):
        assert serve(router, [job([*SYSTEM, first + i]) for i in range(6)]) == "ababab"


def test_a_prompt_that_comes_again_is_placed_by_load():
    router = Router(REPLICAS)
    assert serve(router, [job([i]) for i in range(4)]) == "abab"
    assert serve(router, [job([1]), job([3])]) == "ab"


def test_scoring_neither_follows_nor_uses_up_a_turn():
    router = Router(REPLICAS)
    serve(router, [job([1]), job([2])])
    assert serve(router, [job([2, 3], scoring=True)]) == "a"
    assert serve(router, [job([2, 3, 4])]) == "b"


def test_nothing_follows_to_a_dead_replica():
    router = Router(REPLICAS)
    serve(router, [job([1])])
    assert router.place(job([7]), REPLICAS) == "a"
    assert serve(router, [job([1, 2]), job([7])], alive=["b"]) == "bb"
    router.release(job([7]), "a")


def test_the_oldest_prompts_are_forgotten(monkeypatch):
    monkeypatch.setattr("rollout.engine.routing.REMEMBERED_PROMPTS", 2)
    router = Router(REPLICAS)
    serve(router, [job([i]) for i in range(3)], alive=["b"])
    assert serve(router, [job([0, 9])]) == "a"
    assert serve(router, [job([2, 9])]) == "b"
