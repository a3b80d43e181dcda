"""What every process of one deployment knows about it."""

from dataclasses import dataclass
from pathlib import Path

import ray
from ray import serve

from kvgrid.config import DISK_LABEL, DRAM_LABEL, SUBDIR_LABEL, Settings, parse_size
from kvgrid_cache.errors import SetupError
from kvgrid_cache.index.address import IndexAddress
from kvgrid_cache.shard import ShardConfig


@dataclass(frozen=True)
class Deployed:
    settings: Settings
    generation: int
    """When the application was built. During a rolling update the shards follow the newer one."""
    index: IndexAddress

    @classmethod
    def here(cls, settings: Settings, generation: int) -> "Deployed":
        """Call it inside a Serve replica."""
        app, cluster = serve.get_replica_context().app_name, ray.get_runtime_context().get_session_name()
        return cls(settings, generation, IndexAddress(app, cluster, settings.redis_url))


def shard_config(deployed: Deployed, node: str, labels: dict[str, str]) -> ShardConfig:
    """The cache settings, with a node's own budgets and folder where its labels give them."""
    cache = deployed.settings.cache
    try:
        dram, disk = parse_size(labels.get(DRAM_LABEL, cache.dram)), parse_size(labels.get(DISK_LABEL, cache.disk))
    except ValueError as error:
        raise SetupError(f"Node {node} has a bad {DRAM_LABEL} or {DISK_LABEL} label: {error}.") from None
    directories = tuple(str(Path(directory, labels.get(SUBDIR_LABEL, ""))) for directory in cache.dirs)
    return ShardConfig(deployed.index.app, node, directories, dram, disk, cache.io_threads)
