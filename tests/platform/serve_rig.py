"""Deploys configs through Serve's own builder and version logic, and runs a gateway on the result, with no cluster."""

import secrets
import sys
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import ray
from ray import serve
from ray.runtime_env import RuntimeEnv
from ray.serve import context
from ray.serve._private.build_app import build_app
from ray.serve._private.common import DeploymentID
from ray.serve._private.deploy_utils import deploy_args_to_deployment_info, get_deploy_args
from ray.serve._private.deployment_state import DeploymentTargetState
from ray.serve.config import RequestRouterConfig
from ray.serve.generated.serve_pb2 import DeploymentRoute

from kvgrid import app
from kvgrid.cluster import cache_check, placement
from kvgrid.gateway import deployment


class Answer:
    """Stands for an `ObjectRef`."""

    def __init__(self, value):
        self.value = value

    def __await__(self):
        yield from ()
        return self.value


class FakeServe:
    """Holds what Serve's controller would hold of the application `a`."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self.infos = {}
        self.checked = []
        """The names of the models that vLLM was asked about in the last deploy."""
        self.gpus = 0
        self._context = Mock(runtime_env=RuntimeEnv(), gcs_address="127.0.0.1:1")
        self._context.get_job_id.return_value = "01000000"
        self._context.get_session_name.return_value = "session"
        self.controller = Mock()
        self.controller.list_deployment_ids.remote = lambda: Answer([DeploymentID(name, "a") for name in self.infos])
        self.controller.get_deployment_info.remote = self._deployment_info
        client = SimpleNamespace(_controller=self.controller, http_config=SimpleNamespace(host="127.0.0.1"))
        monkeypatch.setattr(context, "_get_global_client", lambda **_: client)
        monkeypatch.setattr(ray, "get_runtime_context", lambda: self._context)
        monkeypatch.setattr(ray, "get", lambda answer: answer.value)
        monkeypatch.setattr(app, "_application_runtime_env", lambda: dict(self._context.runtime_env))
        monkeypatch.setattr(placement, "expects_gpus", lambda: self.gpus > 0)
        monkeypatch.setattr(placement, "gpus_per_node", lambda _: self.gpus)
        monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Labels": {"a": "b"}}] * 2)
        monkeypatch.setattr(cache_check, "_ping", lambda _: None)
        monkeypatch.setattr(cache_check, "_check_dram", lambda *_: None)
        monkeypatch.setattr(app, "check_models", self._check_models)
        monkeypatch.setattr(RequestRouterConfig, "_serialize_request_router_cls", lambda _: None)  # it is slow
        for name in ("KVGRID_API_KEY", "KVGRID_ADMIN_KEY", "KVGRID_REDIS_URL", "VLLM_API_KEY"):
            monkeypatch.delenv(name, raising=False)

    def deploy(self, config, **variables):
        """Returns the names of the deployments whose replicas Serve would stop."""
        self._context.runtime_env = RuntimeEnv(env_vars=variables)
        self.checked = []
        built = build_app(app.build_update(config, "a"), name="a", default_runtime_env=self._context.runtime_env)
        before = self.infos
        self.infos = {}
        for each in built.deployments:
            config = each._deployment_config
            arguments = get_deploy_args(each.name, each._replica_config, False, False, config, secrets.token_hex())
            self.infos[each.name] = deploy_args_to_deployment_info(**arguments, app_name="a")
        kept = before.keys() & self.infos.keys()
        assert all(self.infos[name].config_changed(before[name]) for name in kept)  # or Serve keeps the old arguments
        restarted = {name for name in kept if _version(before[name]).requires_actor_restart(_version(self.infos[name]))}
        return restarted | (before.keys() - kept)

    def config_of(self, name):
        return self.infos[name].deployment_config

    async def start_gateway(self):
        """The real constructor, without Ray, vLLM and the background tasks."""
        patch = self._monkeypatch.setattr
        replica = SimpleNamespace(app_name="a", replica_id=SimpleNamespace(unique_id="g"))
        patch(serve, "get_replica_context", lambda: replica)
        renderer = SimpleNamespace(Renderer=SimpleNamespace(start=AsyncMock(return_value=Mock())))
        self._monkeypatch.setitem(sys.modules, "kvgrid.engine.render.renderer", renderer)
        for name in ("prepare_process", "keep_serve_port_local", "fetch_model", "UsageBook", "RayHead"):
            patch(deployment, name, Mock())
        patch(deployment, "Background", lambda: SimpleNamespace(spawn=lambda work: work.close()))
        supervisor = Mock()
        supervisor.within().wait_for_shards = AsyncMock(return_value={"node": None})
        patch(deployment, "ensure_supervisor", AsyncMock(return_value=supervisor))

        gateway = object.__new__(type("Gateway", (deployment.Gateway,), {"__del__": lambda _: None}))
        arguments = self.infos["Gateway"].replica_config
        await gateway.__init__(*arguments.init_args, handles=dict.fromkeys(arguments.init_kwargs["handles"], Mock()))
        return gateway

    def _deployment_info(self, name, _app):
        return Answer(DeploymentRoute(deployment_info=self.infos[name].to_proto()).SerializeToString())

    def _check_models(self, models, *_):
        self.checked = [model.names[0] for model in models]


def _version(info):
    return DeploymentTargetState.create(info, 1).version


async def catch_up(gateway):
    """One round of the gateway's background task."""
    await gateway._live.catch_up(gateway._configure)
