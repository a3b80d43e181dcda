"""The gateway as Serve sees it: it puts the parts together."""

import asyncio
from contextlib import suppress
from pathlib import Path

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from kvgrid.cluster.deployed import Deployed
from kvgrid.cluster.heap import settle_heap
from kvgrid.cluster.model_variables import model_variables
from kvgrid.cluster.ray_compat import keep_serve_log_open, keep_serve_port_local, serve_http_options
from kvgrid.cluster.running import REPLICA_NAME_PREFIX
from kvgrid.cluster.supervisor import ensure_supervisor
from kvgrid.config.settings import ModelSettings, Settings
from kvgrid.engine.environment import prepare_process
from kvgrid.engine.token_cache import TokenCache
from kvgrid.gateway.access import Access, is_loopback
from kvgrid.gateway.admin.fleet import Fleet
from kvgrid.gateway.admin.routes import CacheRoutes
from kvgrid.gateway.backend import Backend
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.live_settings import KeyVariables, LiveSettings, Revision
from kvgrid.gateway.metrics import GatewayMetrics
from kvgrid.gateway.pool_split import SplitLog
from kvgrid.gateway.recorder import Recorder
from kvgrid.gateway.rendering import CallRenderer
from kvgrid.gateway.replica_set import ReplicaSet
from kvgrid.gateway.request_record import RecordRequests
from kvgrid.gateway.routes import ModelRoutes
from kvgrid.gateway.usage.book import UsageBook
from kvgrid.gateway.usage.ledger_store import LedgerStore
from kvgrid.gateway.usage.ray_head import RayHead
from kvgrid.responses.store import ResponseStore, open_records
from kvgrid.weights import fetch_model
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.epochs import Epochs, tenant_scope
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.keys import tenant_tag
from kvgrid_router.routers import Routers

_REMIND_SUPERVISOR_S = 3.0
_REMIND_TIMEOUT_S = 30
_SAMPLE_INTERVAL_S = 2.0


def build_http_app(model_routes: ModelRoutes, cache_routes: CacheRoutes, usage: UsageBook) -> FastAPI:
    refuse = model_routes.refuse
    app = FastAPI(openapi_url=None, exception_handlers={Refusal: refuse, ConnectionError: refuse})
    app.add_middleware(RecordRequests, on_started=usage.follow)
    model_routes.add_to(app)
    cache_routes.add_to(app)
    return app


def _recorder(settings: Settings, model: ModelSettings, deployment: str) -> Recorder | None:
    if not settings.record_dir:
        return None
    folder = Path(settings.record_dir, deployment.removeprefix(REPLICA_NAME_PREFIX)).expanduser()
    return Recorder(folder, model.names[0])


class Gateway:
    """Takes clients' requests for all models. All of it runs on one event loop."""

    async def __init__(  # type: ignore[misc]
        self, settings: Settings, generation: int, keys: KeyVariables, *, handles: dict[str, DeploymentHandle]
    ) -> None:
        """Serve awaits the constructor. `handles` has each model's deployment, in the order of `settings.models`."""
        deployed = Deployed.here(settings, generation)
        self._live = LiveSettings(deployed.index.app, Revision(settings, generation, keys))
        access = Access(settings, self._live.environment, is_loopback(serve_http_options().host), keys.expected)
        self._access = access
        prepare_process(on_gpu=False)
        keep_serve_port_local()
        keep_serve_log_open()
        for model in settings.models:
            with model_variables(model):
                await asyncio.to_thread(fetch_model, model, weights=False)
        supervisor = await ensure_supervisor(deployed)
        problems = await supervisor.within(None).wait_for_shards()
        if None not in problems.values():  # no shard runs
            raise SetupError(next(iter(problems.values()), "No Ray node has the labels of cache.node_selector."))

        # Importing vLLM takes seconds, and must follow `prepare_process`.
        from kvgrid.engine.render.renderer import Renderer

        app = deployed.index.app
        own_id = serve.get_replica_context().replica_id.unique_id
        always_restore = settings.cache.restore == "always"
        self._routers = Routers(f"gateway:{own_id}", deployed.index.open(), settings.routing, always_restore)
        self._routers.node = ray.get_runtime_context().get_node_id()
        self._metrics = GatewayMetrics(app, own_id, [model.names[0] for model in settings.models])
        actor_name = ray.get_runtime_context().get_actor_name()
        assert actor_name  # Serve names each of its actors
        self._usage = UsageBook(LedgerStore(RayHead(), app), actor_name, self._metrics)
        self._tokens = TokenCache(settings.token_cache)
        backends = []
        for model, (deployment, handle) in zip(settings.models, handles.items(), strict=True):
            try:
                with model_variables(model):
                    renderer = await Renderer.start(model, self._tokens)
            except (ValueError, OSError) as error:
                raise SetupError(f"vLLM cannot start {model.model}: {error}") from error
            recorder = _recorder(settings, model, deployment)
            replicas = ReplicaSet(deployment, handle)
            backend = Backend(
                settings=model,
                replicas=replicas,
                renderer=CallRenderer(renderer, replicas),
                router=self._routers.add(deployment),
                recorder=recorder,
                metrics=self._metrics,
            )
            backends.append(backend)
        self._backends = backends
        self._recorders = [backend.recorder for backend in backends if backend.recorder]
        self._fleet = Fleet(app, backends, supervisor, self._routers.mirror)
        responses = ResponseStore(open_records(deployed.index), settings.responses)
        self._model_routes = ModelRoutes(self._fleet, access, settings, self._metrics, responses)
        self._model_routes.tenant_limits.share_through(self._routers)
        self._cache_routes = CacheRoutes(self._fleet, access, settings, self._tokens.forget, self._usage, responses)

        self._configure(settings)
        settle_heap()
        await self._live.catch_up(self._configure)  # a key may have been revoked while this gateway started

        self._background = Background()
        self._background.spawn(self._live.run(self._configure))
        self._background.spawn(self._routers.mirror.run())
        self._background.spawn(self._routers.publisher.run())
        self._background.spawn(self._remind_supervisor())
        self._background.spawn(self._fleet.greet_shards())
        self._background.spawn(self._sample_metrics())
        self._background.spawn(responses.run())
        self._usage.start()
        for recorder in self._recorders:
            self._background.spawn(recorder.run())

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Serve calls it once, after the constructor."""
        return build_http_app(self._model_routes, self._cache_routes, self._usage)

    async def check_health(self) -> None:
        """A gateway that cannot take new keys must not go on with the old ones. Serve replaces it."""
        if self._live.failure:
            raise SetupError(self._live.failure)

    async def __del__(self) -> None:
        """Serve awaits it when the gateway stops, also if the constructor failed part of the way."""
        if hasattr(self, "_background"):
            await self._background.close()
            for recorder in self._recorders:
                await recorder.save(everything=True)
            await self._routers.publisher.leave()
            await self._usage.close()

    def _configure(self, settings: Settings) -> None:
        """Hands the settings to every part that can take new ones. `cluster/versions.py` says which those are.

        If models have changed too, this gateway is about to be replaced. Until then it serves those that remain.
        """
        self._access.configure(settings)
        models = {model.names[0]: model for model in settings.models}
        remaining = [backend for backend in self._backends if backend.name in models]
        for backend in remaining:
            backend.configure(models[backend.name], settings.routing)
        self._fleet.backends = remaining or self._backends
        self._model_routes.configure(settings)
        self._cache_routes.configure(settings)
        self._metrics.configure(settings)

    async def _remind_supervisor(self) -> None:
        """A supervisor that Ray has restarted knows no settings, and one that was killed must be made anew.

        This is also how the shards get new quotas. The answer shows which tenants were purged through another gateway,
        so that this one forgets their tokens.
        """
        known: Epochs = {}
        while True:
            settings, generation, _ = self._live.revision
            deployed = Deployed.here(settings, generation)
            tenants = {tenant_scope(tenant_tag(name)): name for name in settings.caches}
            try:
                epochs = await self._fleet.supervisor.within(_REMIND_TIMEOUT_S).configure(deployed)
                for scope in tenants.keys() & epochs.keys():
                    if epochs[scope] != known.get(scope):
                        known[scope] = epochs[scope]
                        self._tokens.forget(tenants[scope])
            except ConnectionError:
                with suppress(ConnectionError):
                    await ensure_supervisor(deployed)
            await asyncio.sleep(_REMIND_SUPERVISOR_S)

    async def _sample_metrics(self) -> None:
        splits = SplitLog()
        while True:
            for backend in self._fleet.backends:
                self._metrics.set_pool_split(backend.name, splits.check(backend.name, backend.replicas.roster))
            replicas = {backend.name: len(backend.replicas.running) for backend in self._fleet.backends}
            self._metrics.sample(self._fleet.mirror, len(self._model_routes.waiting), replicas)
            await asyncio.sleep(_SAMPLE_INTERVAL_S)
