"""A stand-in for an OpenAI-compatible server."""

import asyncio
import json
import threading

from aiohttp import web

from tests.trace_samples import shared_length

_STALL_S = 1000


class FakeServer:
    """Answers on a loopback port, with a prefix cache of no limit, and fails where a test asks it to.

    It serves from a thread of its own. The test that makes it must `close` it.
    """

    def __init__(self):
        self.key = None
        self.context = 4096
        self.delay_s = 0.0
        self.faults = {}
        """By a request's number: "refuse", "stall", "cut" or "error". Number 0 is the benchmark's probe request."""
        self.prompts = []
        self.running = 0
        self.max_running = 0

        app = web.Application()
        app.add_routes([web.get("/v1/models", self._models), web.post("/v1/{api:.*}", self._generate)])
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        host, port = self._runner.addresses[0]
        self.url = f"http://{host}:{port}"
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()

    def close(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _models(self, request):
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            raise web.HTTPUnauthorized
        return web.json_response({"data": [{"id": "fake", "max_model_len": self.context}]})

    async def _generate(self, request):
        body = await request.json()
        prompt = body.get("prompt") or body["messages"][0]["content"].split()
        fault = self.faults.get(len(self.prompts))
        cached_tokens = max((shared_length(prompt, earlier) for earlier in self.prompts), default=0)
        self.prompts.append(prompt)
        if fault == "refuse" or len(prompt) + body["max_tokens"] > self.context:
            raise web.HTTPBadRequest(text="<script>no</script>")
        self.running += 1
        self.max_running = max(self.max_running, self.running)
        try:
            await asyncio.sleep(_STALL_S if fault == "stall" else self.delay_s)
        finally:
            self.running -= 1
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": body["max_tokens"],
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
        stream = "".join(f"data: {json.dumps(event)}\n\n" for event in _events(usage, fault))
        return web.Response(text=stream + "data: [DONE]\n\n")


def _events(usage, fault):
    first = {"choices": [{"text": "a"}]}
    if fault == "cut":
        return [first]
    if fault == "error":
        return [first, {"error": {"message": "dead"}}]
    return [first, {"choices": [{"text": "b", "finish_reason": "length"}]}, {"choices": [], "usage": usage}]
