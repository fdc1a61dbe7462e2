"""Gives each sequence its pages, and finds those of a prefix that has been computed before. Plain Python.

Attention layers need a page for every `PAGE` tokens, in each of the model's page tables. A table whose layers have a
window gives up the pages behind it. Recurrent layers need a state, which is one large block of pages. A cached state is
called a snapshot. All of these come from one pool, and are evicted from it alike, to the host.
"""

import hashlib
from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...kernels.backend import cdiv
from ...kernels.kv_layout import PAGE
from .episodes import Episodes, Mark
from .host_pool import HostPages, HostPool, Transfer
from .page_pool import PagePool

_STATE = -1
"""Stands for the state where a table's number would."""
_ABSENT, _PARKED = -1, -2
"""Stand for a block that is not on the device."""
_FORK_PAGES = 4
"""A prompt that recomputes this many cached pages, for want of a snapshot, leaves one where it parts from them."""
_OPEN_ENDING = 8
"""The next turn may differ in this many of a prompt's last tokens, as when a chat template drops `<think>`."""


class PageNeeds(NamedTuple):
    windows: tuple[int | None, ...] = (None,)
    """For each page table, how many tokens its layers look back. The furthest comes first."""
    state_pages: int = 0

    @property
    def most_state_pages(self) -> int:
        """Those of one sequence, which may have two states, and start from a third."""
        return 3 * self.state_pages

    def least(self, length: int) -> int:
        """With so many pages, one sequence can reach `length`."""
        return sum(_span(window, cdiv(length, PAGE)) for window in self.windows) + self.most_state_pages


def _span(window: int | None, pages: int) -> int:
    """How many of a sequence's `pages` must be held at once. The margin is for tokens that the host has yet to see."""
    return pages if window is None else min(pages, cdiv(window, PAGE) + 3)


def first_seen(window: int | None, page: int) -> int:
    """The first page that the tokens from `page` on attend to."""
    return 0 if window is None else max((page * PAGE - window + 1) // PAGE, 0)


@dataclass(slots=True)
class Allocation:
    """What one sequence holds."""

    tables: list[list[int]]
    prefix: bytes
    """The hash of the tokens in its first `published` pages, which are full."""
    published: int
    trimmed: int
    """It holds only the pages that tokens from this page on attend to. Earlier entries of `tables` mean nothing."""
    states: list[list[int]] = field(default_factory=list)
    """The pages of its own. If it has two, they serve its even and its odd pages."""
    latest: list[int] | None = None
    """The state that its prefill goes on from: a snapshot, one of its own, or none for zeros."""
    prompt_prefix: bytes = b""
    """The hash of as many of its first pages as a later turn is sure to repeat."""
    prompt_rest: bytes = b""
    """The tokens after those pages, of which the same holds."""
    earlier: bytes = b""
    """What `prefix` was one page ago, if the other of two states is still as it was then."""
    stops: list[int] = field(default_factory=list)
    """The lengths at which its prefill is to leave snapshots, the nearest last."""

    @property
    def borrowed(self) -> list[int]:
        """The block of `latest`, if that is a snapshot."""
        return [] if self.latest is None or self.latest in self.states else self.latest[:1]


class StateMove(NamedTuple):
    """The pages of the state that a chunk starts from, unless that is zeros, and of the one that it ends with."""

    source: list[int] | None
    target: list[int]


class _Demand(NamedTuple):
    """The arguments of `acquire`."""

    tokens: array
    reuse: bool
    overruns: bool
    spare: int

    @property
    def states(self) -> int:
        return 1 + self.overruns


class _Hit(NamedTuple):
    """The longest prefix that a sequence can start from, with what is on the device and what is parked."""

    prefixes: list[bytes]
    pages: int
    known: int
    """For how many pages full attention is cached. It is more than `pages` if a window or a snapshot is lacking."""
    rows: list[list[int]]
    """For each table, the last of the prefix's blocks, as far back as its window goes."""
    snapshot: list[int]

    @property
    def prefix(self) -> bytes:
        return self.prefixes[self.pages]


class _Refusal(NamedTuple):
    """It stands, with no further lookup, until the demand changes or so many pages are available."""

    demand: _Demand
    pages: int
    prefix: bytes
    """Where the sequence would start."""


class CacheManager:
    """A block's key is its table and a hash of all tokens up to its end, which each set of weights seeds anew."""

    def __init__(self, pages: int, needs: PageNeeds, host_pages: HostPages) -> None:
        self.host, self._episodes = HostPool(host_pages), Episodes()
        self.pool, self.needs = PagePool(pages, self.host.park), needs
        self._windowed = [(table, window) for table, window in enumerate(needs.windows) if window]
        self._root = bytes(32)
        self._hashed: tuple[bytes, list[bytes]] = b"", []
        self._kept: list[int] = []
        """Snapshots that the step being scheduled must not evict: it reads them, or a sequence waits to."""
        self._refusal: _Refusal | None = None

    def acquire(self, tokens: array, reuse: bool, overruns: bool, spare: int) -> Allocation | None:
        """Room for `tokens`, unless `spare` sequences would be left with no page to grow into.

        If `reuse`, it starts from the longest cached prefix. If the device `overruns` the sequence's end, it gets two
        states, so that the one from before that end survives. Unless it is alone, it also waits for room for a
        snapshot, without which each sample of a group would compute the prompt again.
        """
        demand, refusal, pool = _Demand(tokens, reuse, overruns, spare), self._refusal, self.pool
        if not refusal or refusal.demand != demand or refusal.pages <= pool.available:
            hit = self._look_up(self._prefixes(tokens) if reuse else [self._root])
            if (pages := self._pages_wanted(demand, hit)) <= pool.available:
                self._refusal = None
                return self._allocate(demand, hit)
            refusal = self._refusal = _Refusal(demand, pages, hit.prefix)
        if (snapshot := pool.cached.get((_STATE, refusal.prefix))) is not None:
            pool.share([snapshot])
            self._kept.append(snapshot)
        return None

    def reach(self, allocation: Allocation, wanted: int, last: int) -> int:
        """How far a chunk of prefill can go, of those that end at `last`. It gets the pages that this takes."""
        stop = min(wanted, last, *allocation.stops[-1:])
        if self._windowed:
            stop = min(stop, (len(allocation.tables[-1]) + self.pool.available // len(self._windowed)) * PAGE)
        if allocation.states and stop < last:
            stop -= stop % PAGE
        self.grow(allocation, stop)
        return stop

    def move_state(self, allocation: Allocation, stop: int) -> StateMove:
        """For a chunk that ends at `stop`, up to which the sequence has been published."""
        pool, source, key = self.pool, allocation.latest, (_STATE, allocation.prefix)
        self._kept += allocation.borrowed
        allocation.earlier = b""
        allocation.latest = allocation.states[stop // PAGE % len(allocation.states)]
        if allocation.stops and allocation.stops[-1] == stop:
            has_room = pool.available >= len(allocation.stops) * self.needs.state_pages  # the last matters most
            allocation.stops.pop()
            if has_room and key not in pool.cached:
                allocation.latest = pool.pages(pool.take(self.needs.state_pages))
                pool.publish(key, allocation.latest[0])
        return StateMove(source, allocation.latest)

    def step_scheduled(self) -> None:
        self.pool.release(self._kept)
        self._kept.clear()

    def grow(self, allocation: Allocation, length: int) -> bool:
        """Make room for `length` tokens, if there is any."""
        pages = cdiv(length, PAGE)
        if pages <= len(allocation.tables[-1]):  # the last table is the shortest
            return True
        lacking = [max(pages - len(row), 0) for row in allocation.tables]
        if sum(lacking) > self.pool.available:
            return False
        for row, count in zip(allocation.tables, lacking, strict=True):
            row += [self.pool.take() for _ in range(count)]
        return True

    def trim(self, allocation: Allocation) -> None:
        """Give up the pages that only published tokens attend to. No step that is being scheduled may read them."""
        if allocation.trimmed < allocation.published:
            for table, window in self._windowed:
                behind = slice(first_seen(window, allocation.trimmed), first_seen(window, allocation.published))
                self.pool.release(allocation.tables[table][behind])
            allocation.trimmed = allocation.published

    def publish(self, allocation: Allocation, tokens: array, computed: int) -> None:
        """Offer the full pages among the first `computed` tokens to later sequences."""
        while (allocation.published + 1) * PAGE <= computed:
            allocation.earlier = allocation.prefix if len(allocation.states) == 2 else b""
            allocation.prefix = _extended(allocation.prefix, tokens, allocation.published)
            for table, row in enumerate(allocation.tables):
                self.pool.publish((table, allocation.prefix), row[allocation.published])
            allocation.published += 1

    def release(self, allocation: Allocation, computed: int) -> None:
        """`computed` is the furthest that the device may get. Unless it overwrites it, a state stays as a snapshot."""
        published, states = allocation.published, allocation.states
        if published and allocation.latest in states and computed < (published + len(states)) * PAGE:
            self.pool.publish((_STATE, allocation.prefix), states[published % len(states)][0])
        if allocation.earlier and computed < (published + 1) * PAGE:  # the next turn may lack the stop string
            self.pool.publish((_STATE, allocation.earlier), states[(published - 1) % 2][0])
        self.pool.release(allocation.borrowed + [state[0] for state in states])
        # The end of a prefix is to be evicted before its start, which is of use only while all tables have it.
        firsts = [first_seen(window, allocation.trimmed) for window in self.needs.windows]
        rows = list(zip(allocation.tables, firsts, strict=True))
        places = reversed(range(min(firsts), len(allocation.tables[0])))
        self.pool.release(row[at] for at in places for row, first in rows if first <= at < len(row))

    def forget(self) -> None:
        """Start anew after a change of weights. What running sequences go on to publish hangs off the old root."""
        for each in (self.pool, self.host, self._episodes):
            each.forget()
        self._root, self._hashed, self._refusal = hashlib.sha256(self._root).digest(), (b"", []), None

    def stop_parking(self) -> list[Transfer]:
        """Forget the parked blocks, once the copies that this returns are made."""
        self.host.close()
        self._refusal = None
        return self.host.take_transfers()

    def recognise(self, tokens: array) -> tuple[int | None, int]:
        """The episode that a prompt goes on with, if any, and how many of its tokens have been computed before."""
        episode, pages = self._episodes.follow(tokens, self._prefixes(tokens)) if self._episodes else (None, 0)
        if episode is not None:
            self.host.saw_later_turn()
        return episode, pages * PAGE

    def expect_turn(self, allocation: Allocation, episode: int, prompt_length: int, length: int) -> None:
        """A sample has ended. The next turn may repeat all of it, or only its prompt."""
        if allocation.prefix != allocation.prompt_prefix:
            self._episodes.mark(allocation.prefix, Mark(episode, length))
        shortest = min(prompt_length + PAGE, length)
        self._episodes.mark(allocation.prompt_prefix, Mark(episode, shortest, allocation.prompt_rest))

    def _look_up(self, prefixes: list[bytes]) -> _Hit:
        found = [self._find(table, prefixes[1:]) for table in range(len(self.needs.windows))]
        known, pages = self._longest_hit(prefixes, found)
        rows = [row[first_seen(window, pages) : pages] for row, window in zip(found, self.needs.windows, strict=True)]
        snapshot = self._find(_STATE, [prefixes[pages]]) if pages and self.needs.state_pages else []
        return _Hit(prefixes, pages, known, rows, snapshot)

    def _pages_wanted(self, demand: _Demand, hit: _Hit) -> int:
        needs, new_pages = self.needs, cdiv(len(demand.tokens), PAGE) - hit.pages
        leaves_snapshot = bool(demand.spare and self._stops(demand, hit))
        states = demand.states + self._not_in_use(hit.snapshot) + leaves_snapshot
        rows = zip(hit.rows, needs.windows, strict=True)
        pages = sum(_span(window, self._not_in_use(row) + new_pages) for row, window in rows)
        return pages + states * needs.state_pages + demand.spare * len(needs.windows)

    def _allocate(self, demand: _Demand, hit: _Hit) -> Allocation:
        pool, needs, length = self.pool, self.needs, len(demand.tokens)
        self._hold(hit)
        allocation = Allocation([], hit.prefix, hit.pages, hit.pages, stops=self._stops(demand, hit))
        for table, window in enumerate(needs.windows):
            held = self._find(table, hit.prefixes[1 : hit.pages + 1])
            new_pages = 0 if window else cdiv(length, PAGE) - hit.pages  # a window's are taken chunk by chunk
            allocation.tables.append(held + [pool.take() for _ in range(new_pages)])
        if hit.snapshot:
            allocation.latest = pool.pages(pool.cached[_STATE, hit.prefix])
        if needs.state_pages:
            allocation.states = [pool.pages(pool.take(needs.state_pages)) for _ in range(demand.states)]
        if demand.reuse:
            sure = max(length - 1 - _OPEN_ENDING, 0)
            allocation.prompt_prefix = hit.prefixes[sure // PAGE]
            allocation.prompt_rest = demand.tokens[sure - sure % PAGE : sure].tobytes()
        return allocation

    def _hold(self, hit: _Hit) -> None:
        """Become a user of its blocks, and load those that are parked.

        What the host then has of this prefix is either a copy, or a snapshot or a window that the episode has left
        behind. So it is dropped before the pages of episodes that wait.
        """
        rows = [*enumerate(hit.rows), (_STATE, hit.snapshot)]
        self.pool.share(block for _, row in rows for block in row if block >= 0)
        parked: list[Hashable] = [
            (table, hit.prefixes[end])
            for table, row in rows
            for end, block in enumerate(row, hit.pages + 1 - len(row))
            if block == _PARKED
        ]
        self.host.load(self.pool, parked)
        self.host.pool.evict_first((table, prefix) for table, _ in rows for prefix in hit.prefixes[1 : hit.pages + 1])

    def _stops(self, demand: _Demand, hit: _Hit) -> list[int]:
        """Where its prefill is to leave snapshots."""
        if not (self.needs.state_pages and demand.reuse):
            return []
        ends = {(len(demand.tokens) - 1 - back) // PAGE for back in (0, _OPEN_ENDING)}
        stops = ends | {hit.known} if hit.known - hit.pages >= _FORK_PAGES else ends
        return sorted((page * PAGE for page in stops if page > hit.pages), reverse=True)

    def _find(self, table: int, prefixes: list[bytes]) -> list[int]:
        cached, parked = self.pool.cached, self.host.pool.cached
        keys = [(table, prefix) for prefix in prefixes]
        return [cached.get(key, _PARKED if key in parked else _ABSENT) for key in keys]

    def _not_in_use(self, blocks: list[int]) -> int:
        return self.pool.idle_among(blocks) + blocks.count(_PARKED)

    def _prefixes(self, tokens: array) -> list[bytes]:
        """The hashes of no page, of one, and so on, short of the last token. A group's samples come in a row."""
        if (text := tokens.tobytes()) != self._hashed[0]:
            prefixes = [self._root]
            for page in range((len(tokens) - 1) // PAGE):
                prefixes.append(_extended(prefixes[-1], tokens, page))
            self._hashed = text, prefixes
        return self._hashed[1]

    def _longest_hit(self, prefixes: list[bytes], found: list[list[int]]) -> tuple[int, int]:
        """In pages: how far full attention is cached, and how far all that it takes to go on from there is."""
        full = found[: len(found) - len(self._windowed)]
        known = min(([*row, _ABSENT].index(_ABSENT) for row in full), default=len(prefixes) - 1)
        for hit in range(known, 0, -1):
            has_state = not self.needs.state_pages or self._find(_STATE, [prefixes[hit]]) != [_ABSENT]
            if has_state and all(
                _ABSENT not in found[t][first_seen(window, hit) : hit] for t, window in self._windowed
            ):
                return known, hit
        return known, 0


def _extended(prefix: bytes, tokens: array, page: int) -> bytes:
    return hashlib.sha256(prefix + tokens[page * PAGE : (page + 1) * PAGE].tobytes()).digest()
