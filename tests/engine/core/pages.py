from collections import Counter


def audit(pool, tables):
    """Assert that, given all live `tables`, every page is in exactly one state."""
    users = Counter(page for table in tables for page in table.pages)
    assert pool._users == [users[page] for page in range(pool.size)]
    assert sorted([*users, *pool._free, *pool._idle]) == list(range(pool.size))
    assert {page: key for key, (page, _) in pool._trie.items()} == pool._keys
    assert pool._idle.keys() <= pool._keys.keys() and pool._keys.keys().isdisjoint(pool._free)
