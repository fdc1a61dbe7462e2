import time


def wait_for(condition):
    end = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.001)


def under_way(engine, prompt, params):
    """Submits a request, and gives its future once it has some of its tokens."""
    before = engine.stats()["generated_tokens"]
    future = engine.submit(prompt, params)
    wait_for(lambda: engine.stats()["generated_tokens"] > before)
    return future
