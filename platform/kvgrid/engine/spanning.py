"""Starts an engine's parts on its other nodes, and checks that they have loaded the same model."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from vllm import AsyncEngineArgs
from vllm.config import ModelConfig
from vllm.utils.network_utils import get_ip, get_open_ports_list

from kvgrid.config.topology import Topology
from kvgrid.engine.connector.options import ConnectorOptions
from kvgrid.engine.follower import Follower, NodeOrder
from kvgrid.weights import UnknownWeights

_MEETING_PLACE = ("master_addr", "master_port", "data_parallel_rpc_port")


def check_topology(topology: Topology, model: ModelConfig) -> None:
    """vLLM makes a dense model's ranks independent only on their first nodes, and the others then wait for ever."""
    if topology.nodes > topology.ranks > 1 and not model.is_moe:
        raise ValueError(
            "data-parallel ranks can span nodes only in a model with experts. "
            f"Use `replicas: {topology.ranks}` in place of data_parallel_size."
        )


def with_bridges(
    options: ConnectorOptions, node: int, topology: Topology, others: Sequence[Follower]
) -> ConnectorOptions:
    """The connector's options on one node. `others` are the nodes from 1 on."""
    return options._replace(
        address=others[node - 1].shard_socket if node else options.address,
        bridges=tuple(others[led - 1].bridge for led in topology.led_by(node)),
    )


async def start_followers(
    arguments: AsyncEngineArgs, options: ConnectorOptions | None, topology: Topology, others: Sequence[Follower]
) -> None:
    """Also tells `arguments` where the nodes meet. `options` is None if the engine has no connector of kvgrid's."""
    master_port, rpc_port = get_open_ports_list(2)
    arguments.master_addr = get_ip()
    # With vLLM's fixed defaults, two replicas could not share a node.
    if arguments.master_port == AsyncEngineArgs.master_port:
        arguments.master_port = master_port
    if arguments.data_parallel_rpc_port is None:
        arguments.data_parallel_rpc_port = rpc_port
    meeting_place = {name: getattr(arguments, name) for name in _MEETING_PLACE}
    for node, follower in enumerate(others, start=1):
        node_options = options and with_bridges(options, node, topology, others)
        await follower.start(NodeOrder(meeting_place | {"node_rank": node}, node_options))


async def model_digests(others: Sequence[Follower], memo_directory: Path | None) -> set[str]:
    """Each node reads the model from its own files. Raises `UnknownWeights` if one cannot identify them."""
    answers = await asyncio.gather(*(follower.model_digest(memo_directory) for follower in others))
    digests = set()
    for follower, answer in zip(others, answers, strict=True):
        if isinstance(answer, UnknownWeights):
            raise UnknownWeights(f"on {follower.bridge.host}, {answer}")
        digests.add(answer)
    return digests
