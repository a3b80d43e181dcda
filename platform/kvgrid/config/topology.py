"""How one replica's workers lie on nodes. vLLM gives each node an equal run of consecutive workers."""

from typing import NamedTuple


class Topology(NamedTuple):
    """A replica has one scheduler for each data-parallel rank. Node 0 also runs the replica itself."""

    nodes: int = 1
    ranks: int = 1
    """The data-parallel size."""
    workers_per_rank: int = 1

    @property
    def workers_per_node(self) -> int:
        return self.ranks * self.workers_per_rank // self.nodes

    @property
    def is_even(self) -> bool:
        """Whether each node has whole ranks, or else each rank has whole nodes."""
        if self.nodes < 1:
            return False
        if self.ranks % self.nodes == 0:
            return True
        return self.nodes % self.ranks == 0 and self.workers_per_rank % (self.nodes // self.ranks) == 0

    def nodes_of(self, rank: int) -> range:
        """The nodes of a rank's workers. The first has its scheduler."""
        first = rank * self.nodes // self.ranks
        return range(first, first + max(1, self.nodes // self.ranks))

    def led_by(self, node: int) -> range:
        """The other nodes on which a scheduler on `node` has workers."""
        nodes = self.nodes_of(node * self.ranks // self.nodes)
        return nodes[1:] if nodes[0] == node else range(0)

    def spread(self, gpus_per_node: int) -> "Topology":
        """The same workers on the fewest nodes that hold them."""
        workers = self.ranks * self.workers_per_rank
        options = (self._replace(nodes=nodes) for nodes in range(1, workers + 1))
        return next(option for option in options if option.is_even and option.workers_per_node <= gpus_per_node)
