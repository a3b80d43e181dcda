"""The work that gateways have sent to each replica and to each node's shard, counted at dispatch."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from kvgrid_cache.index.feed import GatewayInfo, Load, ReadTimes
from kvgrid_cache.index.mirror import Owner

Seconds = NDArray[np.floating]
Counts = NDArray[np.intp]

NO_READS: ReadTimes = (0.0, 0.0, 0.0)
_RECENT_HALF_LIFE_S = 30.0
_RECENT_REQUESTS = 4
"""About this many requests for each replica count as recent.

With a longer memory, a replica that was idle or is new would win every tie until it had caught up.
"""
_FADE_INTERVAL_S = 1
_NEGLIGIBLE_REQUESTS = 0.01
_FIGURES = 3
"""A `Load` has this many, and so have `ReadTimes`."""
_QUEUED_S, _ACTIVE, _RECENT = range(_FIGURES)


@dataclass(slots=True, eq=False)
class Booking:
    """One request's part of a replica's load."""

    replica: str
    work_s: float
    """The engine's predicted work before its first token. 0 once it has that token."""
    keys: Sequence[bytes]
    """The chunks that nobody held, which the replica is about to compute."""
    node: str
    reads_s: ReadTimes
    """Its predicted restore, which delays those of all replicas on the node."""


class Loads(NamedTuple):
    """The work that all gateways have sent to each candidate. `Load` explains the first three members."""

    queued_s: Seconds
    active: NDArray[np.floating]
    recent: NDArray[np.floating]
    reads_s: Seconds
    """A row for each of `READ_SOURCES`: the restores that wait on the candidate's node."""


class LoadColumns(NamedTuple):
    """Where a `LoadBook` has some candidates, and their nodes. It holds for as long as the book does."""

    replicas: Counts
    nodes: Counts


class _Table:
    """Three figures for each name: this gateway's own, and those that the other gateways have reported."""

    def __init__(self) -> None:
        self._columns: dict[str, int] = {}
        self.own = np.zeros((_FIGURES, 0))
        self._others = np.zeros((_FIGURES, 0))
        self._reports: dict[str, tuple[Counts, Seconds]] = {}

    def column(self, name: str) -> int:
        """It may replace the array `own`."""
        if name not in self._columns:
            self._add([name])
        return self._columns[name]

    def columns(self, names: Collection[str]) -> Counts:
        self._add(set(names).difference(self._columns))
        return np.fromiter(map(self._columns.__getitem__, names), np.intp, len(names))

    def total(self, columns: Counts) -> Seconds:
        return (self.own + self._others).take(columns, axis=1)

    def own_by_name(self) -> dict[str, list[float]]:
        """It leaves out the names whose figures are all 0."""
        names = list(self._columns)
        used = np.flatnonzero(self.own.any(axis=0))
        return dict(zip(map(names.__getitem__, used.tolist()), self.own.T[used].tolist(), strict=True))

    def set_report(self, gateway: str, names: Collection[str], figures: Iterable[Sequence[float]]) -> None:
        values = np.fromiter(chain.from_iterable(figures), np.float64, _FIGURES * len(names))
        self._reports[gateway] = (self.columns(names), values.reshape(-1, _FIGURES).T)
        self._sum_reports()

    def drop_report(self, gateway: str) -> None:
        del self._reports[gateway]
        self._sum_reports()

    def _sum_reports(self) -> None:
        self._others.fill(0)
        for columns, values in self._reports.values():
            self._others[:, columns] += values

    def _add(self, names: Collection[str]) -> None:
        if not names:
            return
        for name in names:
            self._columns[name] = len(self._columns)
        added = np.zeros((_FIGURES, len(names)))
        self.own = np.hstack([self.own, added])
        self._others = np.hstack([self._others, added])


class LoadBook:
    """Counts the load that one gateway has put on each replica. Whoever calls `book` must later call `finished`."""

    def __init__(
        self, on_change: Callable[[], None] = lambda: None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._on_change = on_change
        self._clock = clock
        self._by_replica = _Table()
        self._by_node = _Table()
        self._restores_by_node: Counter[str] = Counter()
        self._reports: dict[str, GatewayInfo] = {}
        self._faded_at = clock()
        self.computing: dict[bytes, str] = {}
        """The replica that is about to compute each chunk. The index cannot show these chunks yet."""

    def own(self) -> dict[str, Load]:
        """This gateway's load on each replica."""
        self._fade()
        figures = self._by_replica.own_by_name().items()
        return {replica: Load(queued_s, round(active), recent) for replica, (queued_s, active, recent) in figures}

    def own_reads(self) -> dict[str, ReadTimes]:
        """By node: the sum of its bookings' `reads_s`."""
        figures = self._by_node.own_by_name().items()
        return {node: (disk_s, remote_s, shared_s) for node, (disk_s, remote_s, shared_s) in figures}

    def take_reports(self, gateways: Mapping[str, Owner]) -> None:
        """Takes in what the other gateways have said since the last call."""
        for name in self._reports.keys() - gateways.keys():
            del self._reports[name]
            self._by_replica.drop_report(name)
            self._by_node.drop_report(name)
        for name, gateway in gateways.items():
            info = gateway.info
            if info is not self._reports.get(name) and isinstance(info, GatewayInfo):
                self._reports[name] = info
                self._by_replica.set_report(name, info.loads, map(astuple, info.loads.values()))
                self._by_node.set_report(name, info.reads, info.reads.values())

    def columns(self, replicas: Sequence[str], nodes: Sequence[str]) -> LoadColumns:
        return LoadColumns(self._by_replica.columns(replicas), self._by_node.columns(nodes))

    def total(self, columns: LoadColumns) -> Loads:
        """The sum of this gateway's loads and those that the others have reported."""
        self._fade()
        figures = self._by_replica.total(columns.replicas)
        return Loads(figures[_QUEUED_S], figures[_ACTIVE], figures[_RECENT], self._by_node.total(columns.nodes))

    def book(
        self, replica: str, work_s: float, keys: Sequence[bytes], node: str = "", reads_s: ReadTimes = NO_READS
    ) -> Booking:
        self._fade()
        column = self._by_replica.column(replica)
        own = self._by_replica.own
        recent = own[_RECENT]
        replicas_in_use = np.count_nonzero(recent) + (not recent[column])
        recent *= 1 - 1 / (_RECENT_REQUESTS * replicas_in_use)
        own[:, column] += (work_s, 1, 1)
        self.computing.update(dict.fromkeys(keys, replica))
        self._count_restore(node, reads_s, 1)
        self._on_change()
        return Booking(replica, work_s, keys, node, reads_s)

    def prefilled(self, booking: Booking) -> None:
        """The request has its first token, and no longer delays other requests' by much."""
        load = self._own_load(booking.replica)
        load[_QUEUED_S] = max(0.0, load[_QUEUED_S] - booking.work_s)
        for key in booking.keys:
            self.computing.pop(key, None)
        self._count_restore(booking.node, booking.reads_s, -1)
        booking.work_s = 0.0
        booking.keys = ()
        booking.reads_s = NO_READS
        self._on_change()

    def finished(self, booking: Booking) -> None:
        self.prefilled(booking)
        load = self._own_load(booking.replica)
        load[_ACTIVE] -= 1
        if not load[_ACTIVE]:
            load[_QUEUED_S] = 0.0  # so that no rounding error outlives the replica's requests

    def _own_load(self, replica: str) -> Seconds:
        column = self._by_replica.column(replica)
        return self._by_replica.own[:, column]

    def _fade(self) -> None:
        elapsed_s = self._clock() - self._faded_at
        if elapsed_s >= _FADE_INTERVAL_S:
            self._faded_at += elapsed_s
            _, active, recent = self._by_replica.own
            recent *= 0.5 ** (elapsed_s / _RECENT_HALF_LIFE_S)
            recent[(active == 0) & (recent < _NEGLIGIBLE_REQUESTS)] = 0

    def _count_restore(self, node: str, reads_s: ReadTimes, change: int) -> None:
        if reads_s == NO_READS:
            return
        column = self._by_node.column(node)
        self._by_node.own[:, column] += [change * seconds for seconds in reads_s]
        self._restores_by_node[node] += change
        if not self._restores_by_node[node]:
            del self._restores_by_node[node]
            self._by_node.own[:, column] = 0
