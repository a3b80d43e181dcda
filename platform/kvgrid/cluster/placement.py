"""Fits a model's replicas to the cluster: on GPUs or not, and over how many nodes."""

import logging

from kvgrid.cluster.devices import expects_gpus, gpus_per_node
from kvgrid.cluster.running import PlacedModel
from kvgrid.config.engine_flags import USUAL_GPUS_PER_NODE, check_flags
from kvgrid.config.serve_options import accelerator_resources, node_labels
from kvgrid.config.settings import ModelSettings
from kvgrid_cache.types.errors import SetupError

_CPU_BUNDLE = {"CPU": 0.001}
"""Ray refuses an empty bundle."""
logger = logging.getLogger("ray.serve")


def place(model: ModelSettings, unchanged: PlacedModel | None) -> PlacedModel:
    """Engines that need no restart stay as they were placed, whichever nodes have come or gone since."""
    if unchanged is not None:
        return unchanged._replace(settings=model.model_copy(update={"engine_args": unchanged.settings.engine_args}))
    on_gpu = expects_gpus() if model.device == "auto" else model.device == "cuda"
    return PlacedModel(_fitted_to_nodes(model, on_gpu), on_gpu)


def _fitted_to_nodes(model: ModelSettings, on_gpu: bool) -> ModelSettings:
    """Gives `--nnodes` to a model that lacks it, and needs more GPUs than any node has."""
    flags = model.flags
    if not on_gpu or flags.nnodes is not None or flags.gpus < 2:
        return model
    topology = flags.topology.spread(gpus_per_node(node_labels(model)) or USUAL_GPUS_PER_NODE)
    if topology.nodes == 1:
        return model
    if not flags.may_span_nodes:
        logger.warning(
            "%s waits for a node with %d GPUs. To span smaller nodes, set engine_args.nnodes to %d.",
            model.names[0],
            flags.gpus,
            topology.nodes,
        )
        return model
    logger.warning(
        "Each replica of %s takes %d GPUs on each of %d nodes. To choose otherwise, set engine_args.nnodes.",
        model.names[0],
        topology.workers_per_node,
        topology.nodes,
    )
    try:
        engine_args = check_flags([*model.engine_args, f"--nnodes={topology.nodes}"], allow_connector=True)
    except ValueError as error:
        raise SetupError(f"Invalid configuration: {model.names[0]} needs {topology.nodes} nodes: {error}") from None
    return model.model_copy(update={"engine_args": engine_args})


def placement_group(model: ModelSettings, on_gpu: bool, strategy: str) -> dict[str, object]:
    """The options of a deployment whose replicas span nodes: one bundle for each node."""
    topology = model.flags.topology
    if model.max_replicas_per_node is not None:
        raise SetupError(
            f"Invalid configuration: {model.names[0]} spans {topology.nodes} nodes, "
            "and Serve then allows no max_replicas_per_node."
        )
    bundle: dict[str, float] = {"GPU": topology.workers_per_node} if on_gpu else _CPU_BUNDLE
    return {
        "placement_group_bundles": [bundle | accelerator_resources(model) for _ in range(topology.nodes)],
        "placement_group_strategy": strategy,
        "placement_group_bundle_label_selector": [model.node_selector] if model.node_selector else None,
    }
