"""Two nodes: one has the engine, and the other the only disk. The link between them is a tier of any speed."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download

from benchmarks.timing import Timed, first_token
from kvgrid.replica.status import CachingReplicaStatus
from tests.e2e.ray_cluster import RayCluster
from tests.support import wait_for


class RemoteTier(NamedTuple):
    """One replica of a running cluster, and the other hosts, whose disks hold its chunks."""

    cluster: Any
    model: str
    replica: str
    holders: list[Any]

    def send(self, prompt: list[int], **options: Any) -> Timed:
        return first_token(self.cluster, self.model, prompt, replica=self.replica, **options)

    def replica_status(self) -> CachingReplicaStatus:
        replicas: list[CachingReplicaStatus] = self.cluster.status()["replicas"]
        return next(replica for replica in replicas if replica["id"] == self.replica)

    @contextmanager
    def sending_at(self, bits_per_s: int) -> Iterator[None]:
        """The holders share this rate equally."""
        with ExitStack() as limits:
            for host in self.holders:
                limits.enter_context(host.sending_at(bits_per_s // len(self.holders)))
            yield

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Stops the holders' shards alone, so that Ray does not declare their nodes dead."""
        with ExitStack() as stopped:
            for host in self.holders:
                (shard,) = [process for process in host.processes() if process.name().startswith("ray::CacheShard")]
                shard.send_signal(signal.SIGSTOP)
                stopped.callback(shard.send_signal, signal.SIGCONT)
            yield


@contextmanager
def engine_and_holder(model: str, **cache: Any) -> Iterator[RemoteTier]:
    snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])  # the hosts have no way out
    cluster = RayCluster()
    try:
        cluster.add_node("engine", role="engine", **{"kvgrid/disk": "0"})
        cache |= {"dirs": cluster.directory / "cache", "dram": "1GiB", "disk": "16GiB"}
        models = [{"model": model, "node_selector": {"role": "engine"}}]
        cluster.deploy(models=models, cache=cache, redis_url=cluster.redis_url)
        cluster.ready().add_node("holder")  # now, so that the gateway is not placed behind the slow link
        wait_for(lambda: len(cluster.status()["shards"]) == 2 and not cluster.busy() and cluster.flush()["indexed"])
        yield RemoteTier(cluster, model, cluster.replicas()[0], [cluster.hosts["holder"]])
    finally:
        cluster.close()
