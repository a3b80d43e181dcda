"""Starts a server as an arm of `kvgrid bench` would, and talks to it. It needs nothing from the tests."""

import random
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx
import msgspec

from kvgrid.tools.bench.arms import Arms
from kvgrid.tools.bench.study import ArmName, Study
from kvgrid_cache.types.errors import SetupError

_TOKEN_IDS = range(1000, 30_000)
_REQUEST_TIMEOUT_S = 180.0
_FIRST_HIT_TIMEOUT_S = 90.0


def random_tokens(count: int) -> list[int]:
    """Ordinary tokens in any vocabulary of 30,000 or more."""
    return random.choices(_TOKEN_IDS, k=count)


class Server:
    """A running kvgrid or plain vLLM. Threads may share it. An answer other than 200 raises SetupError."""

    def __init__(self, url: str, key: str | None = None) -> None:
        self.url = url
        self.key = key
        headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        # Shorter than the servers' own keep-alive, or a request could fail on a connection that is just closing.
        limits = httpx.Limits(keepalive_expiry=2)
        self._http = httpx.Client(
            base_url=url, headers=headers, limits=limits, timeout=_REQUEST_TIMEOUT_S, trust_env=False
        )

    @cached_property
    def model(self) -> str:
        return str(self.get("/v1/models").json()["data"][0]["id"])

    def get(self, path: str) -> httpx.Response:
        return _checked(self._http.get(path))

    def post(self, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> Any:
        response = _checked(self._http.post(path, content=msgspec.json.encode(body or {}), headers=headers))
        return msgspec.json.decode(response.content)

    def complete(self, prompt: list[int], headers: Mapping[str, str] | None = None, **fields: Any) -> Any:
        body = {"model": self.model, "prompt": prompt, "max_tokens": 1, "temperature": 0}
        return self.post("/v1/completions", body | fields, headers)

    def is_healthy(self) -> bool:
        try:
            return self._http.get("/health").is_success
        except httpx.TransportError:
            return False

    def status(self) -> Any:
        return self.get("/cache/status").json()

    def clear(self, *tiers: str) -> None:
        """First waits for the stores under way, so that the other tiers hold all that was computed."""
        for answer in (self.post("/cache/flush"), self.post("/cache/clear", {"tiers": tiers})):
            if answer["unreachable"]:
                raise SetupError(f"A replica or shard did not answer a flush or a clear: {answer['unreachable']}")

    def wait_until_caching(self) -> None:
        """A GPU engine serves, and misses, until it has pinned the arena."""
        replica = self.status()["replicas"][0]
        if replica["bypass"]:
            raise SetupError(f"The engine bypasses the cache: {replica['bypass']}")
        deadline = time.monotonic() + _FIRST_HIT_TIMEOUT_S
        while True:
            prompt = random_tokens(replica["chunk_tokens"] + 1)
            self.complete(prompt)
            self.clear("hbm")
            account = self.complete(prompt, {"x-kvgrid-restore": "always"})["kvgrid"]
            if account["cached"]["dram"]:
                return
            if time.monotonic() > deadline:
                raise SetupError(f"No prompt came back from DRAM in {_FIRST_HIT_TIMEOUT_S:g} s. The last: {account}")
            time.sleep(1)


@contextmanager
def running_arm(study: Study, arm: ArmName, logs: Path) -> Iterator[Server]:
    """Checks first that this machine can run all of the study's arms."""
    arms = Arms(study)
    arms.check()
    print(f"Starting the {arm} arm", flush=True)
    with arms.running(arm, logs) as target:
        yield Server(target.urls[0])


def _checked(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        raise SetupError(f"{response.url.path} answered {response.status_code}: {response.text[:500]}")
    return response
