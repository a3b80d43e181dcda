"""Groups a drive's chunks by size, tenant, model and epoch, which is all that a clear or a quota asks about."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from kvgrid_cache.disk.column import NO_ROW
from kvgrid_cache.disk.row_heap import RowHeap
from kvgrid_cache.disk.rows import NO_KIND, Rows
from kvgrid_cache.policy.eviction import EvictionQueue
from kvgrid_cache.types.chunk import Chunk

_Traits = tuple[int, bytes, bytes, int]


def _traits_of(chunk: Chunk) -> _Traits:
    return chunk.size, chunk.tenant, chunk.model, chunk.epoch


@dataclass(slots=True, eq=False)
class Kind:
    """The chunks that have the same size, tenant, model and epoch. A row holds only its kind's number."""

    number: int
    example: Chunk
    slot_bytes: int
    heap: RowHeap
    """The chunks that are neither in use nor pinned."""
    count: int = 0
    cleared: bool = False


class Kinds:
    """The kinds that have chunks, and which row is evicted next, of a slot size or of a tenant."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.by_number: dict[int, Kind] = {}
        self.cleared: set[int] = set()
        """The numbers of the cleared kinds that still have rows."""
        self._by_traits: dict[_Traits, Kind] = {}
        self._free_numbers: list[int] = []
        self._by_size: defaultdict[int, EvictionQueue[int]] = defaultdict(EvictionQueue)
        self._by_tenant: defaultdict[bytes, EvictionQueue[int]] = defaultdict(EvictionQueue)
        """Both rank kinds by the lowest row of each."""

    def of_row(self, row: int) -> Kind:
        return self.by_number[self._rows.kind.cells[row]]

    def join(self, chunk: Chunk, slot_bytes: int, count: int = 1) -> Kind:
        """Counts new rows for chunks like this one."""
        kind = self._by_traits.get(_traits_of(chunk))
        if kind is None:
            number = self._free_numbers.pop() if self._free_numbers else NO_KIND + 1 + len(self.by_number)
            kind = Kind(number, chunk, slot_bytes, RowHeap(self._rows))
            self.by_number[number] = kind
            self._by_traits[_traits_of(chunk)] = kind
        kind.count += count
        return kind

    def leave(self, kind: Kind, count: int = 1) -> None:
        kind.count -= count
        if kind.count:
            return
        if kind.cleared:
            self.cleared.remove(kind.number)
        else:
            del self._by_traits[_traits_of(kind.example)]
        del self.by_number[kind.number]
        self._free_numbers.append(kind.number)

    def clear(self, matches: Callable[[Chunk], bool]) -> list[Kind]:
        """Marks kinds as cleared, takes them out of the order of eviction, and returns them."""
        kinds = [kind for kind in self._by_traits.values() if matches(kind.example)]
        for kind in kinds:
            del self._by_traits[_traits_of(kind.example)]
            self.cleared.add(kind.number)
            kind.cleared = True
            kind.heap = RowHeap(self._rows)
            self.rerank(kind)
        return kinds

    def set_evictable(self, row: int, evictable: bool) -> None:
        if evictable == bool(self._rows.heap_position.cells[row]):
            return
        kind = self.of_row(row)
        lowest = kind.heap.lowest
        if evictable:
            kind.heap.push(row)
        else:
            kind.heap.remove(row)
        if kind.heap.lowest != lowest:
            self.rerank(kind)

    def note_use(self, row: int) -> None:
        """Call it when the row's last use has risen."""
        position = self._rows.heap_position.cells[row]
        if position:
            kind = self.of_row(row)
            kind.heap.sift_down(row)
            if position == 1:
                self.rerank(kind)

    def rerank(self, kind: Kind) -> None:
        """Call it when the top of the kind's heap has changed."""
        row = kind.heap.lowest
        for queue in (self._by_size[kind.slot_bytes], self._by_tenant[kind.example.tenant]):
            if row:
                queue.put(kind.number, self._rows.rank_of(row))
            else:
                queue.remove(kind.number)

    def coldest_by_size(self) -> dict[int, int]:
        return {size: row for size, queue in self._by_size.items() if (row := self._lowest_row(queue))}

    def coldest_of(self, tenant: bytes) -> int:
        return self._lowest_row(self._by_tenant[tenant])

    def _lowest_row(self, queue: EvictionQueue[int]) -> int:
        number = queue.lowest()
        return NO_ROW if number is None else self.by_number[number].heap.lowest
