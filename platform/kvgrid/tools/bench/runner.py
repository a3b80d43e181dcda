"""Runs a study: each arm in turn, and each level of load on it."""

import asyncio
import secrets
from collections import deque
from collections.abc import Coroutine
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import islice
from math import inf
from pathlib import Path
from random import Random
from urllib.parse import urlsplit

from rich.console import Console

from kvgrid.gateway.access import is_loopback
from kvgrid.paced.pace import ANSWER_WORD
from kvgrid.paced.steps import StepCounts, read_steps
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
_PROBE_PROMPT_TOKENS = 128
_PROBE_OUTPUT_TOKENS = 2
_PACED_PROBE_ANSWER = _PROBE_OUTPUT_TOKENS * ANSWER_WORD
"""A server that gives this answer to the probe request is a paced engine."""


class Runner:
    """Runs a study, and writes what it measures to a journal. Use it on the main thread, outside any event loop."""

    def __init__(self, study: Study, out: Path, console: Console) -> None:
        """Checks all that it can before it writes anything."""
        self._study = study
        self._out = out
        self._console = console
        self._workload = Workload(study)
        for note in self._workload.notes:
            console.print(note)
        self._arms = Arms(study)
        self._simulated = study.pace is not None
        # Without a random salt, a second benchmark would hit what the first one left in the server.
        self._salt = secrets.randbits(64)
        self._check_requests_fit()
        if study.arms:
            self._arms.check()
        header = Header(
            format=RESULT_FORMAT,
            kvgrid=version("kvgrid"),
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            study=study.without_secrets(),
            hardware=describe_hardware(),
        )
        self._journal = Journal(out, header)

    def run(self) -> list[str]:
        """Returns a message for each arm that failed. An arm that fails stops none of the others."""
        if not self._study.arms:
            asyncio.run(self._run_levels(self._running_server))
            return []
        failures = []
        for arm in self._study.arms:
            self._console.print(f"Starting {arm}; this takes a minute or more")
            try:
                with self._arms.running(arm, self._out) as target:
                    asyncio.run(self._run_levels(target))
            except SetupError as error:
                message = f"The {arm} arm failed. {error}"
                failures.append(message)
                self._console.print(message, style="yellow")
                self._journal.add(ArmFailure(arm, str(error)))
                asyncio.run(self._journal.save())
        return failures

    @property
    def _running_server(self) -> Target:
        """The target of a study that has no arms."""
        study = self._study
        return Target("server", [study.url or DEFAULT_URL], gpus=study.gpus or 0, api_key=study.api_key)

    def _check_requests_fit(self) -> None:
        """Makes each lane's first request, which raises SetupError if none fits the context."""
        model = None if self._study.arms else asyncio.run(self._served_model())
        for lane in self._schedule(self._study.loads[0], model).lanes:
            next(lane.requests, None)

    def _schedule(self, load: float, model: Model | None) -> Schedule:
        """The context is the study's or the model's, whichever is shorter."""
        limits = [self._study.context_tokens, model.context_tokens if model else None]
        context_tokens = min((limit for limit in limits if limit), default=None)
        return self._workload.schedule(load, context_tokens)

    async def _served_model(self) -> Model:
        async with Client.open(self._running_server, self._study.stall_s) as client:
            return await client.model(self._study.model)

    async def _run_levels(self, target: Target) -> None:
        """Runs the study's loads. A sweep then doubles the last one until the throughput stops rising."""
        study = self._study
        async with Client.open(target, study.stall_s) as client:
            model = await client.model(None if study.arms else study.model)
            await self._probe(client, model)
            pending_loads = deque(study.loads)
            doublings_left = _MAX_DOUBLINGS if study.sweep else 0
            best_throughput = 0.0
            level = 0
            while pending_loads:
                load = pending_loads.popleft()
                # With a salt of its own, a level finds nothing of the earlier levels in the cache.
                prompts = Prompts(study, model.name, salt=seed_of(self._salt, level))
                driver = Driver(client, prompts, study.stall_s)
                throughput = await self._run_level(driver, target, model, load)
                may_double = not pending_loads and doublings_left > 0 and 2 * load <= study.greatest_load
                if may_double and not is_saturated(throughput, best_throughput):
                    pending_loads.append(2 * load)
                    doublings_left -= 1
                best_throughput = max(best_throughput, throughput)
                level += 1

    async def _probe(self, client: Client, model: Model) -> None:
        """Sends one short request for each replica, and does not measure it.

        This spares the first measured requests the server's one-off work, and shows at once if the server refuses all.
        """
        unscaled_study = self._study.model_copy(update={"scale": 1.0})
        prompts = Prompts(unscaled_study, model.name, salt=secrets.randbits(64))
        prompt_tokens = _PROBE_PROMPT_TOKENS
        if model.context_tokens:
            prompt_tokens = min(prompt_tokens, model.context_tokens // 4)
        requests = unique_requests(Random(0), prompt_tokens, _PROBE_OUTPUT_TOKENS)
        bodies = [prompts.make(request).body for request in islice(requests, self._study.replicas)]
        answers = await asyncio.gather(*(client.send(prompts.path, body, server) for server, body in enumerate(bodies)))
        for answer in answers:
            if answer.error:
                raise SetupError(f"The server failed a first, short request to {prompts.path}: {answer.error}")
            if answer.opening == _PACED_PROBE_ANSWER:
                self._simulated = True

    async def _run_level(self, driver: Driver, target: Target, model: Model, load: float) -> float:
        """Returns the successful requests per second."""
        schedule = self._schedule(load, model)
        title = self._title(target, load)
        failed_warm_ups = await self._warm_up(driver, schedule, title)
        progress = Progress(self._console, title, schedule.requests, schedule.duration_s)
        succeeded = 0

        def on_sample(sample: Sample) -> None:
            nonlocal succeeded
            if sample.succeeded_within(schedule.duration_s):
                succeeded += 1
            progress.count(sample)
            self._journal.add(sample)

        # NVML can read only this machine's GPUs.
        is_local = is_loopback(urlsplit(target.urls[0]).hostname)
        gpus = Gpus(target.gpus if is_local else 0)
        start = RunStart(
            arm=target.arm,
            load=load,
            model=model.name,
            gpus=target.gpus,
            duration_s=schedule.duration_s,
            simulated=self._simulated,
        )
        self._journal.add(start)
        steps_before = _paced_steps(target)
        try:
            await self._watch(driver.play(schedule.lanes, schedule.duration_s, on_sample), driver, progress, gpus)
            steps_after = _paced_steps(target)
            end = RunEnd(
                distinct_tokens=driver.distinct_tokens,
                left_out=self._workload.left_out,
                failed_warm_ups=failed_warm_ups,
                paced_steps=steps_after.since(steps_before) if steps_before and steps_after else None,
            )
            self._journal.add(end)
        finally:
            await self._journal.save()
        return succeeded / min(driver.elapsed_s, schedule.duration_s or inf)

    def _title(self, target: Target, load: float) -> str:
        unit = "x" if self._study.workload == "trace" else ""
        note = " (simulated)" if self._simulated else ""
        return f"{target.arm} at {load:g}{unit}{note}"

    async def _warm_up(self, driver: Driver, schedule: Schedule, title: str) -> int:
        """Returns the number of requests that failed."""
        if not schedule.warm_up:
            return 0
        progress = Progress(self._console, f"{title}, warming up", schedule.warm_up_requests, duration_s=None)
        play = driver.play(schedule.warm_up, duration_s=None, on_sample=progress.count)
        await self._watch(play, driver, progress, Gpus(count=0))
        return progress.failed

    async def _watch(self, play: Coroutine[None, None, None], driver: Driver, progress: Progress, gpus: Gpus) -> None:
        """Runs `play`. Once a second meanwhile, it reads the energy counters, shows progress and saves the journal."""
        playing = asyncio.create_task(play)
        try:
            await asyncio.sleep(0)  # lets `play` start the driver's clock
            with progress:
                while True:
                    joules = gpus.joules()
                    if joules is not None:
                        self._journal.add(Energy(driver.elapsed_s, joules))
                    progress.show(driver.elapsed_s, driver.in_flight, last=playing.done())
                    if playing.done():
                        return playing.result()
                    await asyncio.shield(self._journal.save())
                    await asyncio.wait([playing], timeout=_TICK_S)
        finally:
            playing.cancel()
            await asyncio.gather(playing, return_exceptions=True)


def _paced_steps(target: Target) -> StepCounts | None:
    return read_steps(target.steps_folder) if target.steps_folder else None
