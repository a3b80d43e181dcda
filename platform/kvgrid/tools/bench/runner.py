"""Runs a study: each arm in turn, and each level of load on it."""

import asyncio
import re
import secrets
from collections.abc import Coroutine
from datetime import UTC, datetime
from importlib.metadata import version
from math import inf
from pathlib import Path
from random import Random
from typing import Any
from urllib.parse import urlsplit

from rich.console import Console

from kvgrid.gateway.access import is_loopback
from kvgrid.paced.pace import ANSWER_WORD
from kvgrid.paced.steps import read_steps
from kvgrid.tools.bench.arms import Arms
from kvgrid.tools.bench.client import Client, Model, Target
from kvgrid.tools.bench.driver import Driver
from kvgrid.tools.bench.generators import unique_requests
from kvgrid.tools.bench.hardware import Gpus, describe_hardware
from kvgrid.tools.bench.journal import RESULT_FORMAT, ArmFailure, Energy, Header, Journal, RunEnd, RunStart, Sample
from kvgrid.tools.bench.progress import Progress
from kvgrid.tools.bench.prompts import Prompts
from kvgrid.tools.bench.study import Study
from kvgrid.tools.bench.summary import is_saturated
from kvgrid.tools.bench.workloads import Schedule, Workload
from kvgrid.tools.traces.request import seed_of
from kvgrid_cache.types.errors import SetupError

DEFAULT_URL = "http://127.0.0.1:8000"
_MAX_DOUBLINGS = 10
_TICK_S = 1.0
_GREETING_TOKENS = 128
_PACED_GREETING = 2 * ANSWER_WORD
"""A paced server's answer to the first request."""


class Runner:
    def __init__(self, study: Study, out: Path, console: Console) -> None:
        """Checks all that it can before it writes anything."""
        self._study, self._out, self._console = study, out, console
        self._workload, self._arms = Workload(study), Arms(study)
        self._simulated = study.pace is not None
        self._salt = secrets.randbits(64)  # or a second benchmark would hit what the first left in the server
        for lane in self._schedule(study.loads[0], None if study.arms else asyncio.run(self._served_model())).lanes:
            next(lane.requests, None)
        if study.arms:
            self._arms.check()
        started = datetime.now(UTC).isoformat(timespec="seconds")
        settings = _without_secrets(study)
        self._journal = Journal(out, Header(RESULT_FORMAT, version("kvgrid"), started, settings, describe_hardware()))

    def run(self) -> list[str]:
        """Returns why arms failed. One that does stops none of the others."""
        failures = []
        if not self._study.arms:
            asyncio.run(self._run_levels(self._server))
        for arm in self._study.arms:
            self._console.print(f"Starting {arm}; this takes a minute or more")
            try:
                with self._arms.running(arm, self._out) as target:
                    asyncio.run(self._run_levels(target))
            except SetupError as error:
                failures.append(f"The {arm} arm failed. {error}")
                self._console.print(failures[-1], style="yellow")
                self._journal.add(ArmFailure(arm, str(error)))
                asyncio.run(self._journal.save())
        return failures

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
                may_double = len(loads) < len(study.loads) + _MAX_DOUBLINGS and 2 * load <= study.greatest_load
                if study.sweep and level == len(loads) - 1 and not is_saturated(throughput, best):
                    loads += [2 * load] if may_double else []
                best = max(best, throughput)

    async def _greet(self, client: Client, model: Model) -> None:
        """Spares the first measured requests the server's one-off work, and shows at once if it takes none."""
        prompts = Prompts(self._study.model_copy(update={"scale": 1.0}), model.name, secrets.randbits(64))
        requests = unique_requests(Random(0), min(_GREETING_TOKENS, (model.context_tokens or 1 << 20) // 4), 2)
        greetings = (client.send(prompts.path, prompts.make(next(requests))[0], n) for n in range(self._study.replicas))
        for answer in await asyncio.gather(*greetings):
            if answer.error:
                raise SetupError(f"The server failed a first, short request to {prompts.path}: {answer.error}")
            self._simulated |= answer.opening == _PACED_GREETING

    async def _run_level(self, client: Client, target: Target, model: Model, load: float, salt: int) -> float:
        """Returns the successful requests per second. With a salt of its own, a level finds nothing in the cache."""
        study, journal, schedule = self._study, self._journal, self._schedule(load, model)
        driver = Driver(client, Prompts(study, model.name, salt), study.stall_s)
        title = f"{target.arm} at {load:g}{'x' if study.workload == 'trace' else ''}"
        title += " (simulated)" if self._simulated else ""
        warming = Progress(self._console, f"{title}, warming up", schedule.warm_up_requests, None)
        if schedule.warm_up:
            await self._watch(driver.play(schedule.warm_up, None, warming.count), driver, warming, Gpus(0))
        progress, succeeded = Progress(self._console, title, schedule.requests, schedule.duration_s), 0

        def record(sample: Sample) -> None:
            nonlocal succeeded
            succeeded += sample.error is None and sample.ended_s <= (schedule.duration_s or inf)
            progress.count(sample)
            journal.add(sample)

        gpus = Gpus(target.gpus if is_loopback(urlsplit(target.urls[0]).hostname) else 0)
        journal.add(RunStart(target.arm, load, model.name, target.gpus, schedule.duration_s, self._simulated))
        steps_before = read_steps(target.steps_folder) if target.steps_folder else None
        try:
            await self._watch(driver.play(schedule.lanes, schedule.duration_s, record), driver, progress, gpus)
            steps = (
                read_steps(target.steps_folder).since(steps_before) if target.steps_folder and steps_before else None
            )
            journal.add(RunEnd(driver.distinct_tokens, self._workload.left_out, warming.failed, steps))
        finally:
            await journal.save()
        return succeeded / min(driver.elapsed_s, schedule.duration_s or inf)

    async def _watch(self, play: Coroutine[None, None, None], driver: Driver, progress: Progress, gpus: Gpus) -> None:
        """Every second while it plays: reads the energy counters, shows progress and saves the journal."""
        playing = asyncio.create_task(play)
        try:
            await asyncio.sleep(0)  # starts the driver's clock
            with progress:
                while True:
                    if (joules := gpus.joules()) is not None:
                        self._journal.add(Energy(driver.elapsed_s, joules))
                    progress.show(driver.elapsed_s, driver.in_flight, last=playing.done())
                    if playing.done():
                        return playing.result()
                    await asyncio.shield(self._journal.save())
                    await asyncio.wait([playing], timeout=_TICK_S)
        finally:
            playing.cancel()
            await asyncio.gather(playing, return_exceptions=True)


def _without_secrets(study: Study) -> dict[str, Any]:
    """Reports are passed around."""
    flags = re.sub(r"(--hf[-_]token[=\0])[^\0]+", r"\1...", "\0".join(study.engine_args))
    url = study.url and re.sub(r"//[^/]*@", "//", study.url)
    return study.model_dump() | {"url": url, "engine_args": flags.split("\0") if flags else []}
