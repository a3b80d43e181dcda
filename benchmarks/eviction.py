"""Simulated hit rates of LRU, and of eviction that keeps a live session's prefix for longer."""

import argparse
import heapq
from collections.abc import Iterator
from itertools import count, islice, product
from math import inf
from pathlib import Path
from typing import NamedTuple

from kvgrid.tools.plan.simulated_pool import keep
from kvgrid.tools.traces.reader import Trace
from kvgrid.tools.traces.request import Request, reshape
from kvgrid_cache.policy.slots import SlotTable

_GRACES_S = (30, 120, 600)
_LIVE_WITHIN_S = {"any follow-up": inf, "a follow-up within a minute": 60}


class Use(NamedTuple):
    """One request, as the cache sees it."""

    at_s: float
    keys: list[bytes]
    tokens: int
    gap_s: float | None
    """Since the turn before, if there was one."""


def on_their_own_clocks(trace: Trace, active: int) -> Iterator[Request]:
    """Keeps each session's pauses, which are what a policy could learn from. One that ends is replaced."""
    waiting = filter(None, trace.sessions())
    order = count()  # breaks ties in the heap
    heap: list[tuple[float, int, Request, Iterator[Request]]] = []

    def advance(turns: Iterator[Request], now_s: float, last: Request | None) -> bool:
        """Schedules a session's next turn. False if it has none."""
        request = next(turns, None)
        if request is None:
            return False
        pause_s = request.at_s - last.at_s if last else 0
        heapq.heappush(heap, (now_s + pause_s, next(order), request, turns))
        return True

    for session in islice(waiting, active):
        advance(iter(session), 0, None)
    while heap:
        now_s, _, request, turns = heapq.heappop(heap)
        yield request._replace(at_s=now_s)
        if not advance(turns, now_s, request):
            advance(iter(next(waiting, ())), now_s, None)


def read_uses(requests: Iterator[Request], chunk_tokens: int) -> list[Use]:
    """A request is a follow-up if more than its first chunk was seen before."""
    uses = []
    last_used: dict[bytes, float] = {}
    shared: dict[int, bytes] = {}  # one bytes object for each key, to save memory
    for request in requests:
        blocks = reshape(request, 1, chunk_tokens).blocks[: request.prompt_tokens // chunk_tokens].tolist()
        keys = [shared.setdefault(block, block.to_bytes(8)) for block in blocks]
        before_s = next((last_used[key] for key in reversed(keys[1:]) if key in last_used), None)
        gap_s = None if before_s is None else request.at_s - before_s
        uses.append(Use(request.at_s, keys, request.prompt_tokens, gap_s))
        last_used.update(dict.fromkeys(keys, request.at_s))
    return uses


def hit_chunks(uses: list[Use], capacity: int, live_within_s: float = 0, grace_s: float = 0) -> int:
    table = SlotTable(0, capacity, on_change=lambda *_: None)
    hits = 0
    for number, (at_s, keys, _, gap_s) in enumerate(uses):
        live = gap_s is not None and gap_s <= live_within_s
        stamp_s = at_s + grace_s if live else at_s
        used_at = round(stamp_s * 1e9) + number
        missing = [depth for depth, key in enumerate(keys) if not table.touch(key, used_at)]
        hits += missing[0] if missing else len(keys)
        for depth in missing:
            keep(table, keys[depth], depth, used_at)
    return hits


class HitRates(NamedTuple):
    """In percent of all prompt tokens."""

    lru: float
    gains: dict[tuple[str, int], float]
    """Over LRU, by what makes a session live and by the seconds that its prefix stays longer."""


def measure(trace: Trace, capacities: list[int], chunk_tokens: int, sessions: int) -> dict[int, HitRates]:
    """Prints and returns the hit rates of each capacity, which is in tokens."""
    requests = on_their_own_clocks(trace, sessions) if trace.has_sessions else trace.rows()
    uses = read_uses(requests, chunk_tokens)
    per_chunk = 100 * chunk_tokens / sum(use.tokens for use in uses)
    results = {}
    for capacity in capacities:
        lru = hit_chunks(uses, capacity // chunk_tokens)
        print(f"{capacity:,} tokens: LRU {lru * per_chunk:.1f}%")
        gains = {}
        for (name, within_s), grace_s in product(_LIVE_WITHIN_S.items(), _GRACES_S):
            gain = (hit_chunks(uses, capacity // chunk_tokens, within_s, grace_s) - lru) * per_chunk
            print(f"  {grace_s} s longer after {name}: {gain:+.1f} points", flush=True)
            gains[name, grace_s] = gain
        results[capacity] = HitRates(lru * per_chunk, gains)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--capacity-tokens", type=int, nargs="+", required=True)
    parser.add_argument("--chunk-tokens", type=int, default=512)
    parser.add_argument("--sessions", type=int, default=128)
    options = parser.parse_args()
    measure(Trace(options.trace), options.capacity_tokens, options.chunk_tokens, options.sessions)


if __name__ == "__main__":
    main()
