"""Runs each stage in a process of its own, so that one which crashes or hangs costs only itself."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import psutil

from benchmarks.gpu_check.logs import ServerLogs
from benchmarks.gpu_check.machine import REPOSITORY, describe_machine, stage_environment
from benchmarks.gpu_check.options import Options
from benchmarks.gpu_check.report import headline, load_report, save_report
from benchmarks.gpu_check.results import Outcome, StageResult, judge
from kvgrid.tools.up.processes import kill_all
from kvgrid_cache.types.errors import SetupError

STAGE_COMMAND = (sys.executable, "-m", "benchmarks.gpu_check.stages")
_POLL_S = 0.5
_STOP_TIMEOUT_S = 60.0


class Runner:
    """Runs stages one after another, and saves the report before and after each."""

    def __init__(self, options: Options, out: Path, timeout_s: float, command: Sequence[str] = STAGE_COMMAND) -> None:
        """`command` is given a stage's name, its scratch folder and the options, and writes `outcome.json` there."""
        self._options = options
        self._out = out
        self._timeout_s = timeout_s
        self._command = command
        self._report = load_report(out, options.on_gpu)
        self._machine = describe_machine()
        for folder in (out, Path(options.cache_dir)):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                raise SetupError(f"Cannot write to {folder}: {error.strerror}.") from None

    def run(self, names: Sequence[str]) -> bool:
        """Says whether all of these stages passed."""
        for name in names:
            print(f"=== {name}", flush=True)
            result = self._run_stage(name)
            verdict = "passed" if result.passed else f"FAILED. {result.error}"
            print(f"=== {name}, after {result.seconds:.0f} s: {verdict}", flush=True)
        print(f"{headline(self._report)}. The report is {self._out / 'report.md'}")
        return all(self._report.stages[name].passed for name in names)

    def _run_stage(self, name: str) -> StageResult:
        started = datetime.now(UTC).isoformat(timespec="seconds")
        result = StageResult(started=started, machine=self._machine, error="It was interrupted.")
        self._report.stages[name] = result
        save_report(self._report, self._out)
        log = self._out / f"{name}.log"
        began = time.monotonic()
        # `kvgrid up` puts its logs in TMPDIR only if that path has at most 16 characters.
        with tempfile.TemporaryDirectory(prefix="gc-", dir="/tmp") as scratch:
            server_logs = ServerLogs(Path(scratch))
            try:
                judge(result, self._outcome(name, Path(scratch), log, server_logs), self._options.on_gpu)
            except SetupError as error:
                result.error = str(error)
            finally:
                result.seconds = time.monotonic() - began
                if result.passed:
                    log.unlink()
                else:
                    server_logs.append_to(log)
                save_report(self._report, self._out)
        return result

    def _outcome(self, name: str, scratch: Path, log: Path, server_logs: ServerLogs) -> Outcome:
        deadline = time.monotonic() + self._timeout_s
        descendants: set[psutil.Process] = set()
        with (
            tempfile.TemporaryDirectory(prefix="gpu-check-", dir=self._options.cache_dir) as cache_dir,
            log.open("wb") as output,
            log.open(errors="replace") as to_show,
        ):
            options = msgspec.structs.replace(self._options, cache_dir=cache_dir)
            process = subprocess.Popen(
                [*self._command, name, str(scratch), msgspec.json.encode(options).decode()],
                cwd=REPOSITORY,
                env=stage_environment(scratch),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that it gets one signal to stop, from here
            )
            try:
                while not _ends_within(process, _POLL_S):
                    server_logs.keep_new()
                    with suppress(psutil.NoSuchProcess):
                        descendants.update(psutil.Process(process.pid).children(recursive=True))
                    print(to_show.read(), end="", flush=True)
                    if time.monotonic() > deadline:
                        raise SetupError(f"It did not end within {self._timeout_s:g} s.")
            finally:
                _stop(process, descendants)
                print(to_show.read(), end="", flush=True)
        if process.returncode:
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise SetupError(f"It stopped with exit code {process.returncode}: {last_line[:500]}")
        return msgspec.json.decode((scratch / "outcome.json").read_bytes(), type=Outcome)


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _stop(process: subprocess.Popen[bytes], descendants: set[psutil.Process]) -> None:
    """Lets the stage stop its own servers, and then kills any that are left: the next stage needs the GPU."""
    process.terminate()
    if not _ends_within(process, _STOP_TIMEOUT_S):
        process.kill()
        process.wait()
    kill_all(lambda: [descendant for descendant in descendants if descendant.is_running()])
