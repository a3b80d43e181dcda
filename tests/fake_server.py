"""A stand-in for an OpenAI-compatible server, with a prefix cache of no limit and faults on request."""

import asyncio
import json
import threading

from aiohttp import web

from tests.trace_samples import shared_length


class FakeServer:
    def __init__(self):
        self.prompts, self.faults, self.key = [], {}, None
        self.context, self.delay_s = 4096, 0.0
        self.running = self.most_running = 0
        self._loop = asyncio.new_event_loop()
        app = web.Application()
        app.add_routes([web.get("/v1/models", self._models), web.post("/v1/{api:.*}", self._generate)])
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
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
        """`faults` maps a request's number to what goes wrong. Number 0 is the benchmark's greeting."""
        body = await request.json()
        prompt = body.get("prompt") or body["messages"][0]["content"].split()
        fault = self.faults.get(len(self.prompts))
        cached = max((shared_length(prompt, earlier) for earlier in self.prompts), default=0)
        self.prompts.append(prompt)
        if fault == "refuse" or len(prompt) + body["max_tokens"] > self.context:
            raise web.HTTPBadRequest(text="<script>no</script>")
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await asyncio.sleep(1000 if fault == "stall" else self.delay_s)
        finally:
            self.running -= 1
        events = [{"choices": [{"text": "a"}]}, {"choices": [{"text": "b", "finish_reason": "length"}]}]
        usage = {"prompt_tokens": len(prompt), "completion_tokens": body["max_tokens"]}
        events.append({"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}})
        events = {"cut": events[:1], "error": [events[0], {"error": {"message": "dead"}}]}.get(fault, events)
        return web.Response(text="".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n")
