from itertools import product

import pytest

from kvgrid.config.topology import Topology

SHAPES = [Topology(*shape) for shape in product((1, 2, 3, 4, 8), (1, 2, 4, 6), (1, 2, 8))]


@pytest.mark.parametrize("topology", [shape for shape in SHAPES if shape.is_even], ids=str)
def test_a_ranks_nodes_are_those_of_its_workers_and_the_first_leads_the_others(topology):
    led = {}
    for rank in range(topology.ranks):
        workers = range(rank * topology.workers_per_rank, (rank + 1) * topology.workers_per_rank)
        nodes = sorted({worker // topology.workers_per_node for worker in workers})
        assert list(topology.nodes_of(rank)) == nodes
        led[nodes[0]] = nodes[1:]
    assert [list(topology.led_by(node)) for node in range(topology.nodes)] == [
        led.get(node, []) for node in range(topology.nodes)
    ]
