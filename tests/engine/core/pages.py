from collections import Counter

from rollout.engine.core.cache_manager import first_seen


def audit(cache, allocations):
    """Assert that, given all live `allocations`, every page is in exactly one state."""
    pool, users = cache.pool, Counter()
    for allocation in allocations:
        users.update(allocation.borrowed + [state[0] for state in allocation.states])
        for pages, window in zip(allocation.tables, cache.needs.windows, strict=True):
            users.update(pages[first_seen(window, allocation.trimmed) :])
    used, idle = ([page for block in blocks for page in pool.pages(block)] for blocks in (users, pool._idle))
    assert pool._users == [users[page] for page in range(pool.size)]
    assert sorted([*used, *pool._free, *idle]) == list(range(pool.size))
    assert cache.host.pool.available == cache.host.pool.size
    assert pool.available == pool.size - len(used)
    assert {block: key for key, block in pool.cached.items()} == pool._keys
    assert pool._idle.keys() <= pool._keys.keys() <= {*users, *pool._idle}
