"""A middleware for `vllm serve` that empties its caches on request.

vLLM has such a route only in its development mode, which changes more than that about a server that is being timed.
"""

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

RESET_HBM = "/reset/hbm"
RESET_HBM_AND_DRAM = "/reset/hbm-and-dram"
FLAG = f"--middleware={__name__}.ResetRoutes"


class ResetRoutes:
    """Answers the two reset routes with `success`, and passes every other request on."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") not in (RESET_HBM, RESET_HBM_AND_DRAM):
            await self._app(scope, receive, send)
            return
        engine = scope["app"].state.engine_client
        success = await engine.reset_prefix_cache(reset_connector=scope["path"] == RESET_HBM_AND_DRAM)
        await JSONResponse({"success": bool(success)})(scope, receive, send)
