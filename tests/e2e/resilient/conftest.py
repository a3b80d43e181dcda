"""A cluster that is set up to survive the loss of any one part: its head, a worker, a gateway or its Redis.

Its model, chunks and budgets are so small that a request takes little CPU, and every tier evicts all the time.
"""

import secrets
import time
from contextlib import contextmanager

import pytest

from tests.e2e.faults import gateways
from tests.e2e.harness import plain_vllm
from tests.e2e.network import can_make_hosts
from tests.e2e.ray_cluster import RayCluster
from tests.models import make_tiny_llama
from tests.redis_failover import RedisWithSentinel
from tests.support import wait_for

CHUNK_TOKENS = 32
VOCABULARY = 2048
DISK_BYTES = 8 << 20
SHARED_BYTES = 48 << 20
TENANT_KEYS = {"acme": "key-of-acme-8f3a", "globex": "key-of-globex-27c1"}
_ENGINE_FLAGS = ["--served-model-name", "tiny", "--max-model-len", "512", "--num-gpu-blocks-override", "160"]


class ResilientCluster(RayCluster):
    """The head has a shard, and the workers `a` and `b` have a shard and a replica each. Its client is the admin."""

    def __init__(self, model):
        super().__init__(key="key-of-the-admin-5d09", fault_tolerant=True)
        self.model = {"model": model, "replicas": 2, "max_replicas_per_node": 1, "node_selector": {"role": "engine"}}
        self.model["engine_args"] = [*_ENGINE_FLAGS, "--async-scheduling"]
        self.cache = {
            "dirs": self.directory / "cache",
            "dram": "6MiB",
            "disk": DISK_BYTES,
            "shared": self.directory / "shared",
            "shared_size": SHARED_BYTES,
            "chunk_tokens": CHUNK_TOKENS,
            "restore": "always",  # computing so few tokens would always be faster
            "restore_deadline_s": 3,
        }
        self.tenants = {name: {"api_keys": key} for name, key in TENANT_KEYS.items()}
        self.routing = "cache_aware"
        self._guest_keys = [secrets.token_hex()]

    def start_redis(self):
        with self.network.switch.inside():
            self._redis = RedisWithSentinel(self.directory, self.network.switch.address, self._password, self._password)
        self.redis_url = self._redis.url

    def redis_pid(self):
        return self._redis.primary_pid

    def ask_redis(self, *command):
        with self.network.switch.inside(), self._redis.primary as primary:
            return primary.execute_command(*command)

    @contextmanager
    def redis_down(self):
        with self.network.switch.inside(), self._redis.primary_down():  # any other host is entered explicitly
            yield

    def fail_redis_over(self, kill):
        """The replica lacks the last second's writes. Unless it is killed, the old primary takes more for a while."""
        with self.network.switch.inside():
            self._redis.cut_replication()
            time.sleep(1)
            self._redis.fail_over(kill)

    def start(self):
        self.add_node("head")
        for name in "ab":
            self.add_node(name, role="engine")
        self.deploy_config()
        failure = self.failure()
        assert not failure, failure
        self.choose_spared_node()

    def choose_spared_node(self):
        """Sets `spared` to a worker that has a gateway, and `exposed` to the other. Clients then use the first."""
        running = set(gateways(self))
        self.spared, self.exposed = sorted("ab", key=lambda name: running.isdisjoint(self.hosts[name].processes()))
        assert not running.isdisjoint(self.hosts[self.spared].processes()), "Serve has put both gateways on the head"
        self.talk_from(self.hosts[self.spared])
        wait_for(self.healthy)

    def deploy_config(self):
        """Deploys the attributes as they are now. It also replaces a tenant's key, by which the change is seen."""
        self._guest_keys.append(secrets.token_hex())
        self.deploy(
            models=[self.model],
            cache=self.cache,
            tenants=self.tenants | {"guest": {"api_keys": self._guest_keys[-1]}},
            routing=self.routing,
            gateways=2,
            admin_key=self.key,
            redis_url=self.redis_url,
        )

    def follows_config(self):
        """Whether the newest key works and the one before does not. It asks often, so as to reach both gateways."""
        statuses = [
            self.http.get("/v1/models", headers={"authorization": f"Bearer {key}"}).status_code
            for key in self._guest_keys[-2:]
            for _ in range(6)
        ]
        return statuses == [401] * 6 + [200] * 6


@pytest.fixture(scope="package")
def servers(tmp_path_factory):
    """Gives the running cluster, and plain vLLM with the same model."""
    if not can_make_hosts():
        pytest.skip("network namespaces need root and iproute2")
    directory = tmp_path_factory.mktemp("resilient")
    model = make_tiny_llama(directory / "model", vocab_size=VOCABULARY)
    cluster = ResilientCluster(model)
    plain = plain_vllm(model, _ENGINE_FLAGS)
    try:
        cluster.start()
        print(f"{time.strftime('%T')} The cluster runs in {cluster.directory}", flush=True)
        yield cluster, plain.ready()
    finally:
        cluster.close(keep_logs_in=directory / "ray-logs")
        plain.stop()
        print(f"Ray's logs are in {directory / 'ray-logs'}")
