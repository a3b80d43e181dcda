"""Converts the keys that say on which devices and nodes a model's replicas run."""

from kvgrid.config.engine_flags import USUAL_GPUS_PER_NODE
from kvgrid.config.topology import Topology
from kvgrid.tools.convert.fields import Fields, Heading
from kvgrid_cache.types.json import JsonObject

_ACCELERATOR_RESOURCE = "accelerator_type:"
_NO_TPU = "kvgrid runs on NVIDIA GPUs and on CPUs, and not on TPUs."
_NO_RESOURCES = "A replica reserves only its GPUs. To choose its nodes, set node_selector."


class Placement:
    """Gathers one model's keys from the several places in which Ray lets a user say the same thing."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self.keys: JsonObject = {}
        self.nodes: int | None = None
        """The value for `engine_args.nnodes`."""

    @property
    def _gpus(self) -> int:
        return self._topology.ranks * self._topology.workers_per_rank

    def convert(self, config: Fields, deployment: Fields, actor: Fields, experimental: Fields) -> None:
        for fields in (actor, config):
            self._take_accelerator_type(fields)
        accelerator = config.section("accelerator_config")
        kind = accelerator.take("kind", str)
        if kind == "cpu":
            self.keys["device"] = "cpu"
        elif kind not in (None, "gpu"):
            accelerator.note(Heading.DROPPED, "kind", _NO_TPU)
        accelerator.drop_rest(otherwise=_NO_TPU)

        group = config.section("placement_group_config")
        strategy = group.take("strategy", str)
        self._take_bundles(group, infers_device=kind is None)
        self._take_ranks_per_node(experimental)
        self._choose_nodes(strategy, group)
        group.drop_rest()

        self._take_selector(deployment, actor)
        if self.nodes not in (None, 1) or (self.nodes is None and self._gpus > USUAL_GPUS_PER_NODE):
            deployment.drop("max_replicas_per_node", "Serve allows it only for a replica on one node.")
        elif (most := deployment.take("max_replicas_per_node", int)) is not None:
            self.keys["max_replicas_per_node"] = most
        actor.drop_rest(dict.fromkeys(("num_cpus", "num_gpus", "memory", "resources"), _NO_RESOURCES))

    def _take_accelerator_type(self, fields: Fields) -> None:
        name = fields.take("accelerator_type", str)
        if name is not None and name.startswith("TPU"):
            fields.note(Heading.DROPPED, "accelerator_type", _NO_TPU)
        elif name is not None:
            self.keys["accelerator_type"] = "A10G" if name == "A10" else name  # as Ray Serve LLM reads it

    def _take_bundles(self, group: Fields, infers_device: bool) -> None:
        bundles = [group.section("bundle_per_worker")] if "bundle_per_worker" in group.left else []
        bundles += [Fields(each, group.path_of("bundles"), group.notes) for each in group.take("bundles", list) or ()]
        if not bundles:
            return
        shares = [share for bundle in bundles if (share := bundle.take("GPU", int, float))]
        if infers_device and not shares and not any(bundle.left.get("TPU") for bundle in bundles):
            self.keys["device"] = "cpu"
        if shares and shares[0] < 1 and self._gpus == 1:
            self.keys["gpu_fraction"] = shares[0]
        elif any(share < 1 for share in shares):
            text = "A replica with several workers takes a whole GPU for each, and not a part of one."
            group.note(Heading.CHANGED, "", text)
        for bundle in bundles:
            for resource in list(bundle.left):
                if resource.startswith(_ACCELERATOR_RESOURCE) and shares:
                    bundle.take(resource)
                    self.keys.setdefault("accelerator_type", resource.removeprefix(_ACCELERATOR_RESOURCE))
            bundle.drop_rest({"TPU": _NO_TPU}, otherwise=_NO_RESOURCES)

    def _take_ranks_per_node(self, experimental: Fields) -> None:
        per_node = experimental.left.get("dp_size_per_node")
        if type(per_node) is int and per_node > 0 and self._topology.ranks % per_node == 0:
            experimental.take("dp_size_per_node")
            self.nodes = self._topology.ranks // per_node

    def _choose_nodes(self, strategy: str | None, group: Fields) -> None:
        if self._gpus == 1 or self.nodes is not None:
            return
        if strategy == "STRICT_SPREAD":
            self.nodes = self._gpus
        elif strategy == "STRICT_PACK" and self._topology.ranks == 1:
            self.nodes = 1
        elif strategy == "SPREAD":
            text = "kvgrid puts a replica on the fewest nodes. To spread it, set engine_args.nnodes."
            group.note(Heading.DROPPED, "strategy", text)
        elif self._gpus <= USUAL_GPUS_PER_NODE and self.keys.get("device") != "cpu":
            text = (
                f"A replica waits for one node with {self._gpus} GPUs, where Ray would also have used several nodes. "
                "If yours are smaller, set engine_args.nnodes."
            )
            group.note(Heading.CHANGED, "", text)

    def _take_selector(self, deployment: Fields, actor: Fields) -> None:
        selector = actor.take("label_selector", dict) or {}
        key = "placement_group_bundle_label_selector"
        by_bundle = deployment.left.get(key)
        is_list = isinstance(by_bundle, list) and by_bundle and isinstance(by_bundle[0], dict)
        if is_list and all(each == deployment.left[key][0] for each in deployment.left[key]):
            selector = selector | deployment.take(key)[0]
        deployment.drop(key, "node_selector is one selector for all of a replica's nodes.")
        if selector:
            self.keys["node_selector"] = selector
