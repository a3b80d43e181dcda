"""How a chunk is divided among the nodes of one scheduler's workers. Importing this module does not import vLLM."""

from collections.abc import Sequence
from typing import NamedTuple

from kvgrid.engine.connector.options import SlotLayout, SlotPart
from kvgrid_cache.client.bridge import ShardAddress
from kvgrid_cache.client.spanned_link import Part


class NodeParts(NamedTuple):
    """Says which node's slot each worker fills, and where. vLLM gives each node a run of consecutive workers.

    On one node, a slot is as `SlotLayout` describes. On several, a node's slot has its workers' bytes in their order.
    If all ranks have the same KV, each node's slot has the one copy.
    """

    layout: SlotLayout
    stage_block_bytes: Sequence[int]
    workers_per_node: int

    @property
    def nodes(self) -> int:
        return self.layout.ranks * len(self.stage_block_bytes) // self.workers_per_node

    @property
    def sizes(self) -> list[int]:
        """The bytes of each node's slot. Empty if that is the whole chunk."""
        if self.nodes == 1 or self.layout.shared_by > 1:
            return []
        return [sum(map(self._size_of, self._workers_on(node))) for node in range(self.nodes)]

    def node_of(self, worker: int) -> int:
        return worker // self.workers_per_node

    def part(self, worker: int) -> SlotPart:
        """Within the slot of the worker's node."""
        if not self.sizes:
            return self.layout.part(worker, self.stage_block_bytes)
        earlier_workers = range(self._workers_on(self.node_of(worker)).start, worker)
        return SlotPart(sum(map(self._size_of, earlier_workers)), self._size_of(worker))

    def _workers_on(self, node: int) -> range:
        return range(node * self.workers_per_node, (node + 1) * self.workers_per_node)

    def _size_of(self, worker: int) -> int:
        return self.layout.part(worker, self.stage_block_bytes).size


def shard_parts(addresses: Sequence[ShardAddress], chunk_bytes: int, sizes: Sequence[int]) -> list[Part]:
    """What the shard at each address holds of a chunk. `sizes` is as in `NodeParts`."""
    if not sizes:
        return [Part(address, chunk_bytes) for address in addresses]
    return [Part(address, size, number) for number, (address, size) in enumerate(zip(addresses, sizes, strict=True))]
