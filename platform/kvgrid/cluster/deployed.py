"""What every process of one deployment knows about it."""

from dataclasses import dataclass

import ray
from ray import serve

from kvgrid.config.settings import Settings
from kvgrid_cache.index.address import IndexAddress


@dataclass(frozen=True)
class Deployed:
    """One deployment of the application. Gateways and replicas send it to the supervisor."""

    settings: Settings
    generation: int
    """When the application was built, in nanoseconds. During a rolling update the shards follow the newer one."""
    index: IndexAddress

    @classmethod
    def here(cls, settings: Settings, generation: int) -> "Deployed":
        """The deployment that this process belongs to. Call it inside a Serve replica."""
        index = IndexAddress(
            app=serve.get_replica_context().app_name,
            cluster=ray.get_runtime_context().get_session_name(),
            redis_url=settings.redis_url,
        )
        return cls(settings, generation, index)
