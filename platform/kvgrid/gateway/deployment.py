"""The gateway as Serve sees it: it puts the parts together."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from ray import serve

from kvgrid.cluster import Deployed, keep_serve_port_local
from kvgrid.config import Settings
from kvgrid.engine.environment import prepare_process
from kvgrid.gateway.access import Access, is_loopback
from kvgrid.gateway.backend import Backend
from kvgrid.gateway.cache_control import CacheControl
from kvgrid.gateway.recorder import Recorder
from kvgrid.gateway.routes import Routes
from kvgrid.gateway.token_cache import TokenCache
from kvgrid.supervisor import ensure_supervisor
from kvgrid.weights import fetch_model
from kvgrid_cache.errors import SetupError
from kvgrid_cache.tasks import Background
from kvgrid_router.routers import Routers

_REMIND_SUPERVISOR_S = 3.0


class Gateway:
    async def __init__(self, settings: Settings, generation: int, handles: dict[str, Any]) -> None:  # type: ignore[misc]
        deployed = Deployed.here(settings, generation)
        prepare_process(on_gpu=False)
        keep_serve_port_local()
        for model in settings.models:
            await asyncio.to_thread(fetch_model, model, weights=False)
        supervisor = await ensure_supervisor(deployed)
        problems = await supervisor.call("wait_for_shards", timeout_s=None)
        if None not in problems.values():
            raise SetupError(next(iter(problems.values()), "No Ray node has the labels of cache.node_selector."))

        from kvgrid.engine.renderer import Renderer

        name = f"gateway:{serve.get_replica_context().replica_id.unique_id}"
        self._routers = Routers(name, deployed.index.open(), settings.routing, settings.cache.restore == "always")
        backends, tokens = [], TokenCache(settings.token_cache)
        for model, (deployment, handle) in zip(settings.models, handles.items(), strict=True):
            try:
                renderer = await Renderer.start(model, tokens)
            except (ValueError, OSError) as error:
                raise SetupError(f"vLLM cannot start {model.model}: {error}") from error
            recorder = None
            if settings.record_dir:
                folder = Path(settings.record_dir, deployment.removeprefix("Replica-")).expanduser()
                recorder = Recorder(folder, model.names[0])
            backends.append(Backend(deployment, model, handle, renderer, self._routers.add(deployment), recorder))
        self._recorders = [backend.recorder for backend in backends if backend.recorder]
        access = Access(
            settings.api_key or os.environ.get("KVGRID_API_KEY") or None,
            settings.admin_key or os.environ.get("KVGRID_ADMIN_KEY") or None,
            loopback=is_loopback(serve.context._get_global_client().http_config.host),
        )
        mirror, publisher = self._routers.mirror, self._routers.publisher
        self._routes = Routes(backends, CacheControl(deployed.index, backends, supervisor, mirror), access)
        self._background = Background()
        for work in (mirror.run(), publisher.run(), self._remind_supervisor(deployed, supervisor)):
            self._background.spawn(work)
        for recorder in self._recorders:
            self._background.spawn(recorder.run())

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._routes.app()

    async def __del__(self) -> None:
        if hasattr(self, "_background"):
            await self._background.close()
            for recorder in self._recorders:
                await recorder.save(everything=True)
            await self._routers.publisher.leave()

    @staticmethod
    async def _remind_supervisor(deployed: Deployed, supervisor: Any) -> None:
        """A supervisor that Ray has restarted knows no settings, and one that was killed must be made anew."""
        while True:
            await asyncio.sleep(_REMIND_SUPERVISOR_S)
            try:
                await supervisor.call("configure", deployed, timeout_s=30)
            except ConnectionError:
                with suppress(ConnectionError):
                    await ensure_supervisor(deployed)
