"""The gateway as Serve sees it: it puts the parts together."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from ray import serve

from kvgrid.cluster.deployed import Deployed
from kvgrid.cluster.ray_compat import keep_serve_port_local, serve_http_options
from kvgrid.cluster.supervisor import ensure_supervisor
from kvgrid.config.settings import Settings
from kvgrid.engine.environment import prepare_process
from kvgrid.engine.token_cache import TokenCache
from kvgrid.gateway.access import Access, is_loopback
from kvgrid.gateway.admin.fleet import Fleet
from kvgrid.gateway.admin.routes import CacheRoutes
from kvgrid.gateway.backend import Backend
from kvgrid.gateway.metrics import GatewayMetrics
from kvgrid.gateway.recorder import Recorder
from kvgrid.gateway.routes import Routes
from kvgrid.weights import fetch_model
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.epochs import tenant_scope
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.keys import tenant_tag
from kvgrid_router.routers import Routers

_REMIND_SUPERVISOR_S, _SAMPLE_S = 3.0, 2.0


class Gateway:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, generation: int, handles: dict[str, Any], key_variables: list[str]
    ) -> None:
        deployed = Deployed.here(settings, generation)
        loopback = is_loopback(serve_http_options().host)
        access = Access(settings, os.environ, loopback, key_variables)
        prepare_process(on_gpu=False)
        keep_serve_port_local()
        for model in settings.models:
            await asyncio.to_thread(fetch_model, model, weights=False)
        supervisor = await ensure_supervisor(deployed)
        problems = await supervisor.call("wait_for_shards", timeout_s=None)
        if None not in problems.values():
            raise SetupError(next(iter(problems.values()), "No Ray node has the labels of cache.node_selector."))

        from kvgrid.engine.render.renderer import Renderer

        own_id, app = serve.get_replica_context().replica_id.unique_id, deployed.index.app
        always = settings.cache.restore == "always"
        self._routers = Routers(f"gateway:{own_id}", deployed.index.open(), settings.routing, always)
        self._metrics = GatewayMetrics(app, own_id, [model.names[0] for model in settings.models])
        backends, self._tokens = [], TokenCache(settings.token_cache)
        for model, (deployment, handle) in zip(settings.models, handles.items(), strict=True):
            try:
                renderer = await Renderer.start(model, self._tokens)
            except (ValueError, OSError) as error:
                raise SetupError(f"vLLM cannot start {model.model}: {error}") from error
            recorder = None
            if settings.record_dir:
                folder = Path(settings.record_dir, deployment.removeprefix("Replica-")).expanduser()
                recorder = Recorder(folder, model.names[0])
            router = self._routers.add(deployment)
            backends.append(Backend(deployment, model, handle, renderer, router, recorder, self._metrics))
        self._recorders = [backend.recorder for backend in backends if backend.recorder]
        mirror, publisher = self._routers.mirror, self._routers.publisher
        self._fleet = Fleet(app, backends, supervisor, mirror)
        self._routes = Routes(self._fleet, access, settings.limits, self._metrics)
        self._cache_routes = CacheRoutes(self._fleet, access, settings, self._tokens.forget)
        self._background = Background()
        for work in (mirror.run(), publisher.run(), self._remind_supervisor(deployed), self._sample_metrics()):
            self._background.spawn(work)
        for recorder in self._recorders:
            self._background.spawn(recorder.run())

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = self._routes.app()
        self._cache_routes.add_to(app)
        return app

    async def __del__(self) -> None:
        if hasattr(self, "_background"):
            await self._background.close()
            for recorder in self._recorders:
                await recorder.save(everything=True)
            await self._routers.publisher.leave()

    async def _remind_supervisor(self, deployed: Deployed) -> None:
        """A supervisor that Ray has restarted knows no settings, and one that was killed must be made anew.

        Its answer tells of the tenants that were purged through another gateway.
        """
        scopes = {tenant_scope(tenant_tag(name)): name for name in deployed.settings.caches}
        known: dict[str, int] = {}
        while True:
            try:
                epochs = await self._fleet.supervisor.call("configure", deployed, timeout_s=30)
                for scope in scopes.keys() & epochs.keys():
                    if epochs[scope] != known.get(scope):
                        known[scope] = epochs[scope]
                        self._tokens.forget(scopes[scope])
            except ConnectionError:
                with suppress(ConnectionError):
                    await ensure_supervisor(deployed)
            await asyncio.sleep(_REMIND_SUPERVISOR_S)

    async def _sample_metrics(self) -> None:
        while True:
            replicas = {backend.names[0]: len(backend.roster.candidates) for backend in self._fleet.backends}
            self._metrics.sample(self._fleet.mirror, len(self._routes.waiting), replicas)
            await asyncio.sleep(_SAMPLE_S)
