"""Samples of /cache/status, and a loopback server that gives them and the live page under a route prefix.

The samples have only the members that `kvgrid status` and the live page read.
"""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files

from kvgrid_cache.types.json import JsonObject

PAGE_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'"
MARKUP = "<img src=x onerror=\"document.title='ran'\"> [bold]x[/nope]"
"""Text that shows whether a page runs it as HTML, or a terminal reads it as rich's markup."""
_GIB = 1 << 30
_STEPS = 90
_STEP_S = 10


def healthy() -> JsonObject:
    now = int(time.time())
    counts = {
        "cached": {"hbm": 400_000, "dram": 200_000, "disk": 120_000, "remote": 30_000},
        "missed": {"evicted": 40_000, "new": 200_000, "deadline": 10_000},
        "prefill_saved_s": 1234.5,
    }
    place = {"node": "1f3a" * 14, "address": "10.0.0.7", "problems": []}
    fills = {
        "dram": {"capacity_bytes": 64 * _GIB, "used_bytes": 48 * _GIB},
        "disk": {"capacity_bytes": 2048 * _GIB, "used_bytes": 512 * _GIB},
    }
    return {
        "degraded": [],
        "warnings": [],
        "replicas": [{"id": "k3v9x2ab", "model": "llama", "bypass": None, "requests_running": 17, **place, **counts}],
        "shards": [{"id": "5e1f0c9a77b2", "draining": False, **place, **fills}],
        "totals": counts,
        "usage": {"since": now - 86_400, "tenants": {"acme": tenant_usage(1000), "beta": tenant_usage(1)}, **counts},
        "history": _history(now),
        "tenants": {"acme": {"dram_bytes": 3 * _GIB, "disk_bytes": 300 * _GIB}},
        "pins": {"9c41d7e0": now + 3 * 3600},
    }


def tenant_usage(scale: int, model: str = "llama") -> JsonObject:
    cached = {"hbm": 400 * scale, "dram": 200 * scale, "disk": 120 * scale, "remote": 30 * scale}
    counts = {"requests": 2 * scale, "prompt_tokens": 999 * scale, "cached_tokens": 750 * scale, "cached": cached}
    counts["output_tokens"] = 64 * scale
    return counts | {"models": {model: counts}}


def _history(now: int) -> list[dict[str, int]]:
    first_step = now // _STEP_S - _STEPS + 1
    return [
        {
            "at": (first_step + step) * _STEP_S,
            "hbm": 40 * step,
            "dram": 900,
            "disk": step % 9 * 200,
            "remote": 0,
            "computed": 2000 - 20 * step,
        }
        for step in range(_STEPS)
    ]


def degraded() -> JsonObject:
    status = healthy()
    silent = {"node": "b7c2" * 14, "problems": ["it did not answer in time"]}
    status["shards"][0] |= {"draining": True, "problems": [MARKUP]}
    status["replicas"][0]["bypass"] = "its attention is not supported"
    status["shards"].append({"id": None, **silent})
    status["replicas"].append({"id": "q8m1z5cd", "model": "qwen", **silent})
    status["degraded"] = [
        "replica q8m1z5cd: it did not answer in time",
        f"shard on 1f3a1f3a1f3a: {MARKUP}",
        "shard on b7c2b7c2b7c2: it did not answer in time",
    ]
    return status


def with_nodes_and_pins() -> JsonObject:
    kept = {"state": "kept", "detail": "it runs [bold]Training"}
    draining = {"node": "b7c2" * 14, "state": "draining", "detail": "5 chunks moved, 9 left"}
    return healthy() | {
        "nodes": [draining, {"node": "c1" * 28, **kept}, {"node": "d2" * 28, **kept}],
        "pin_details": {"9c41d7e0": {"tenant": "acme", "model": "llama", "tokens": 2048, "bytes": _GIB // 4}},
    }


def idle() -> JsonObject:
    status = healthy()
    nothing = {"cached": dict.fromkeys(status["totals"]["cached"], 0), "missed": {}, "prefill_saved_s": 0.0}
    status["replicas"][0] |= nothing | {"requests_running": 0}
    status["shards"][0]["disk"] = {"capacity_bytes": 0, "used_bytes": 0}
    history = [dict.fromkeys(step, 0) | {"at": step["at"]} for step in status["history"]]
    usage = status["usage"] | nothing | {"tenants": {}}
    return status | {"totals": nothing, "usage": usage, "history": history, "pins": {}}


class StatusServer(ThreadingHTTPServer):
    """Stands in for a gateway. A test sets its `status` and `key`, and closes it."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/llm"
        self.status: JsonObject | None = healthy()
        """If None, the server closes each connection without an answer."""
        self.key: str | None = None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    """Answers one request to a `StatusServer`."""

    server: StatusServer

    def do_GET(self) -> None:
        if self.path in ("/llm/cache", "/llm/cache/"):
            self._answer(200, files("kvgrid.gateway.admin").joinpath("page.html").read_text(), "text/html")
        elif self.path != "/llm/cache/status":
            self._answer(404, "{}")
        elif self.server.key and self.headers["authorization"] != f"Bearer {self.server.key}":
            self._answer(401, json.dumps({"error": {"message": "The admin key is required."}}))
        elif self.server.status is not None:
            self._answer(200, json.dumps(self.server.status))

    def _answer(self, code: int, body: str, kind: str = "application/json") -> None:
        self.send_response(code)
        self.send_header("content-type", kind)
        self.send_header("content-security-policy", PAGE_POLICY)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: object) -> None:
        pass
