"""Runs a study: each arm in turn, and each level of load on it."""

import asyncio
import secrets
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from random import Random
from urllib.parse import urlsplit

from rich.console import Console

from kvgrid.bench.arms import Arms
from kvgrid.bench.client import Client, Model, Target
from kvgrid.bench.driver import Driver
from kvgrid.bench.generators import unique_requests
from kvgrid.bench.hardware import Gpus, describe_hardware
from kvgrid.bench.journal import RESULT_FORMAT, Energy, Header, Journal, RunEnd, RunStart, Sample
from kvgrid.bench.progress import Progress
from kvgrid.bench.prompts import Prompts
from kvgrid.bench.study import Study
from kvgrid.bench.summary import is_saturated
from kvgrid.bench.workloads import Lane, Schedule, Workload
from kvgrid.gateway.access import is_loopback
from kvgrid.traces.request import seed_of
from kvgrid_cache.errors import SetupError

DEFAULT_URL = "http://127.0.0.1:8000"
_MOST_DOUBLINGS = 10
_TICK_S = 1.0
_GREETING_TOKENS = 128


class Runner:
    def __init__(self, study: Study, out: Path, console: Console) -> None:
        """Checks all that it can before it writes anything."""
        self._study, self._out, self._console = study, out, console
        self._workload, self._arms = Workload(study), Arms(study)
        self._salt = secrets.randbits(64)  # or a second benchmark would hit what the first left in the server
        for lane in self._schedule(study.loads[0], None if study.arms else asyncio.run(self._served_model())).lanes:
            next(lane.requests, None)
        if study.arms:
            self._arms.check()
        started = datetime.now(UTC).isoformat(timespec="seconds")
        settings = study.model_dump() | {"url": study.url and _without_password(study.url)}
        self._journal = Journal(out, Header(RESULT_FORMAT, version("kvgrid"), started, settings, describe_hardware()))

    def run(self) -> None:
        if not self._study.arms:
            asyncio.run(self._run_levels(self._server))
        for arm in self._study.arms:
            self._console.print(f"Starting {arm}; this takes a minute or more")
            with self._arms.running(arm, self._out) as target:
                asyncio.run(self._run_levels(target))

    @property
    def _server(self) -> Target:
        return Target("server", [self._study.url or DEFAULT_URL], self._study.gpus or 0, self._study.api_key)

    def _schedule(self, load: float, model: Model | None) -> Schedule:
        contexts = (self._study.context_tokens, model.context_tokens if model else None)
        return self._workload.schedule(load, min(filter(None, contexts), default=None))

    async def _served_model(self) -> Model:
        async with Client.open(self._server, self._study.stall_s) as client:
            return await client.model(self._study.model)

    async def _run_levels(self, target: Target) -> None:
        study = self._study
        async with Client.open(target, study.stall_s) as client:
            model = await client.model(None if study.arms else study.model)
            await self._greet(client, model)
            loads, best = study.loads, 0.0
            for level, load in enumerate(loads):
                throughput = await self._run_level(client, target, model, load, seed_of(self._salt, level))
                doublings = len(loads) - len(study.loads)
                if study.sweep and level == len(loads) - 1 and not is_saturated(throughput, best):
                    loads += [2 * load] if doublings < _MOST_DOUBLINGS else []
                best = max(best, throughput)

    async def _greet(self, client: Client, model: Model) -> None:
        """Spares the first measured requests the server's one-off work, and shows at once if it takes none."""
        prompts = Prompts(self._study.model_copy(update={"scale": 1.0}), model.name, secrets.randbits(64))
        requests = unique_requests(Random(0), min(_GREETING_TOKENS, (model.context_tokens or 1 << 20) // 4), 2)
        greetings = (client.send(prompts.path, prompts.make(next(requests))[0], n) for n in range(self._study.replicas))
        for answer in await asyncio.gather(*greetings):
            if answer.error:
                raise SetupError(f"The server failed a first, short request to {prompts.path}: {answer.error}")

    async def _run_level(self, client: Client, target: Target, model: Model, load: float, salt: int) -> float:
        """Returns the successful requests per second. With a salt of its own, a level finds nothing in the cache."""
        study, journal = self._study, self._journal
        schedule = self._schedule(load, model)
        driver = Driver(client, Prompts(study, model.name, salt))
        title = f"{target.arm} at {load:g}{'x' if study.workload == 'trace' else ''}"
        if schedule.warm_up:
            with Progress(self._console, f"{title}, warming up", study.sessions, None) as progress:
                await self._play(driver, schedule.warm_up, None, progress, None)
        journal.add(RunStart(target.arm, load, model.name, target.gpus))
        is_local = is_loopback(urlsplit(target.urls[0]).hostname or "")
        with Progress(self._console, title, schedule.requests, schedule.duration_s) as progress:
            try:
                gpus = Gpus(target.gpus if is_local else 0)
                succeeded = await self._play(driver, schedule.lanes, schedule.duration_s, progress, gpus)
                journal.add(RunEnd(driver.distinct_tokens, self._workload.left_out))
            finally:
                await journal.save()
        return succeeded / driver.elapsed_s

    async def _play(
        self, driver: Driver, lanes: list[Lane], duration_s: float | None, progress: Progress, gpus: Gpus | None
    ) -> int:
        """Without `gpus` it is a warm-up, and nothing goes to the journal."""
        succeeded = 0

        def record(sample: Sample) -> None:
            nonlocal succeeded
            succeeded += sample.error is None
            progress.count(sample)
            if gpus is not None:
                self._journal.add(sample)

        playing = asyncio.create_task(driver.play(lanes, duration_s, record))
        try:
            await asyncio.sleep(0)  # starts the driver's clock
            while True:
                if gpus is not None and (joules := gpus.joules()) is not None:
                    self._journal.add(Energy(driver.elapsed_s, joules))
                progress.show(driver.elapsed_s, driver.in_flight, last=playing.done())
                if playing.done():
                    playing.result()
                    return succeeded
                await asyncio.shield(self._journal.save())
                await asyncio.wait([playing], timeout=_TICK_S)
        finally:
            playing.cancel()
            with suppress(asyncio.CancelledError, SetupError):
                await playing


def _without_password(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
