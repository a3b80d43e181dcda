"""The set-ups that a study compares. Each starts on this machine with an empty cache and the same budgets."""

import json
import os
import secrets
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from kvgrid.cluster.gpus import visible_gpus
from kvgrid.config.settings import DEFAULT_MODEL, ModelSettings, Settings
from kvgrid.engine.environment import cpu_threads, prepare_process
from kvgrid.paced.catalogue import named_pace
from kvgrid.paced.folder import write_model
from kvgrid.paced.steps import STEPS_FOLDER
from kvgrid.tools.bench.client import Target
from kvgrid.tools.bench.study import ArmName, Study
from kvgrid.tools.up.overrides import override
from kvgrid.tools.up.preflight import check_machine
from kvgrid.tools.up.processes import Processes, free_port
from kvgrid.weights import fetch_model
from kvgrid_cache.dram.arena import require_shared_memory
from kvgrid_cache.types.errors import SetupError

_BLOCK_TOKENS = 16
_START_TIMEOUT_S = 3600.0
_STOP_TIMEOUT_S = 45.0
_ARENA_WAIT_S = 1800.0
"""vLLM's own tiers pin their memory before they serve, so kvgrid's arms do too."""
_PLAIN_ARMS = ("hbm", "vllm-dram", "vllm-fs")
_ROUTER_ARMS = ("round-robin", "least-loaded", "prefix-affinity")
_PACED_TIERS = "kvgrid.engine.paced.vllm_tiers"


class Launch(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    port: int


class Arms:
    def __init__(self, study: Study) -> None:
        self._study = study
        self._pace = named_pace(study.pace) if study.pace else None
        self._gpus = [] if self._pace else visible_gpus()
        self._engine_id = f"kvgrid-bench-{secrets.token_hex(8)}"
        flags = [f"--max-model-len={study.context_tokens}"] if study.context_tokens else []
        if study.hbm_tokens:  # vLLM keeps one block empty
            flags += [
                f"--block-size={_BLOCK_TOKENS}",
                f"--num-gpu-blocks-override={study.hbm_tokens // _BLOCK_TOKENS + 1}",
            ]
        if self._pace:
            flags.append(f"--served-model-name={self._pace.served_name}")
        model = study.model or DEFAULT_MODEL
        model = str(Path(model).absolute()) if Path(model).exists() else model
        self._model = ModelSettings(model=model, replicas=study.replicas, engine_args=flags + study.engine_args)

    def check(self) -> None:
        """Finds now what would stop a later arm after the earlier ones have run."""
        if 0 < len(self._gpus) < (wanted := self._model.flags.gpus * self._model.replicas):
            raise SetupError(f"The replicas need {wanted} GPUs, and this machine has {len(self._gpus)}.")
        for arm in self._study.arms:
            if arm.startswith("vllm-") and not (self._gpus or self._pace):
                raise SetupError(f"The {arm} arm needs a GPU, as vLLM's own tiers do, or --pace.")
            if arm == "vllm-fs":
                require_shared_memory(self._pace.shrink(self._study.dram) if self._pace else self._study.dram)
            if arm in _ROUTER_ARMS and self._study.replicas < 2:
                raise SetupError(f"The {arm} arm has nothing to choose between: use --replicas 2 or more.")
            if arm not in _PLAIN_ARMS:
                if self._nodes(arm) > 1 and not shutil.which("redis-server"):
                    raise SetupError(f"The {arm} arm has several nodes, which need redis-server on PATH.")
                with self._empty_directories() as directories:
                    as_served = override(self.settings(arm, directories).model_dump(), {}, {}, {}, [])
                    check_machine(as_served, "127.0.0.1", free_port(), self._nodes(arm))
        if self._pace is None:
            fetch_model(self._model, weights=True)

    @contextmanager
    def running(self, arm: ArmName, logs: Path) -> Iterator[Target]:
        with ExitStack() as made:
            directories, processes = made.enter_context(self._empty_directories()), Processes(logs)
            try:
                launches = self.plain(arm, directories) if arm in _PLAIN_ARMS else [self._kvgrid(arm, directories)]
                names = [f"{arm}-{number}" if number else arm for number in range(len(launches))]
                urls = [f"http://127.0.0.1:{launch.port}" for launch in launches]
                for name, launch in zip(names, launches, strict=True):
                    processes.start(name, launch.command, launch.environment)
                for name, url in zip(names, urls, strict=True):
                    try:
                        processes.wait_until(name, partial(_is_ready, arm, url, processes), _START_TIMEOUT_S)
                    except SetupError as error:
                        raise SetupError(f"{error}\nIts output is in {logs / name}.log") from None
                gpus = self._model.replicas * self._model.flags.gpus if self._gpus else 0
                steps = _paced_folder(directories) / STEPS_FOLDER if self._pace else None
                yield Target(arm, urls, gpus, unnamed_tier="hbm" if arm == "hbm" else "unknown", steps_folder=steps)
            finally:
                with _uninterrupted():
                    processes.ask_to_stop(_STOP_TIMEOUT_S)
                    processes.stop()
                    for left in Path("/dev/shm").glob(f"vllm_offload_{self._engine_id}*"):  # by a vLLM that was killed
                        left.unlink(missing_ok=True)
                    made.close()

    def settings(self, arm: ArmName, directories: Sequence[str]) -> Settings:
        """The budgets are the whole machine's, so nodes divide them. `kvgrid up` scales them for a paced model."""
        study, nodes = self._study, self._nodes(arm)
        cache = {
            "dirs": directories,
            "dram": study.dram // nodes,
            "disk": 0 if arm == "dram" else study.disk // nodes,
            "chunk_tokens": study.chunk_tokens,
            "arena_wait_s": _ARENA_WAIT_S,
            "simulated_read_rate": study.drive_rate and study.drive_rate // nodes,
        }
        model = self._model.model_copy(update={"model": self._model_name(directories)})
        routing = arm.replace("-", "_") if arm in _ROUTER_ARMS else "cache_aware"
        return Settings.parse({"models": [model], "cache": cache, "routing": routing})

    def plain(self, arm: ArmName, directories: Sequence[str]) -> list[Launch]:
        launches, width = [], self._model.flags.gpus
        for replica in range(self._model.replicas):
            port, environment = free_port(), dict(os.environ)
            threads = None if self._gpus else cpu_threads(width * self._model.replicas)
            prepare_process(bool(self._gpus), threads, environment)
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus[replica * width : (replica + 1) * width])
            environment.setdefault("NCCL_SOCKET_IFNAME", "lo")
            command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", self._model_name(directories)]
            command += ["--host=127.0.0.1", f"--port={port}", "--enable-prompt-tokens-details"]
            command += ["--disable-uvicorn-access-log", *self._model.engine_args]
            if arm != "hbm":
                connector = self._own_tiers(arm, directories) | {"engine_id": f"{self._engine_id}-{replica}"}
                command.append(f"--kv-transfer-config={json.dumps(connector)}")
            launches.append(Launch(command, environment, port))
        return launches

    def _own_tiers(self, arm: ArmName, directories: Sequence[str]) -> dict[str, Any]:
        """vLLM's `fs` tier takes one directory, which its replicas share, and has no budget."""
        tiers: dict[str, Any] = {
            "cpu_bytes_to_use": self._study.dram // self._model.replicas,
            "block_size": self._study.chunk_tokens,
        }
        files: dict[str, Any] = {"type": "fs", "root_dir": directories[0]}
        if self._pace:
            files |= {"type": "PacedFileTier", "module_path": _PACED_TIERS, "drive_rate": self._study.drive_rate}
            tiers |= {"spec_name": "PacedDramSpec", "spec_module_path": _PACED_TIERS}
        if arm == "vllm-fs":
            tiers["spec_name"] = "PacedTieringSpec" if self._pace else "TieringOffloadingSpec"
            tiers["secondary_tiers"] = [files]
        return {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": tiers}

    def _kvgrid(self, arm: ArmName, directories: Sequence[str]) -> Launch:
        config, port = Path(directories[0], "config.json"), free_port()
        config.write_text(self.settings(arm, directories).model_dump_json())
        command = [sys.executable, "-m", "kvgrid", "up", str(config), f"--port={port}", "--no-dashboard"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KVGRID_")}
        return Launch([*command, f"--nodes={self._nodes(arm)}"], environment | {"PYTHONUNBUFFERED": "1"}, port)

    def _model_name(self, directories: Sequence[str]) -> str:
        return str(_paced_folder(directories)) if self._pace else self._model.model

    def _nodes(self, arm: ArmName) -> int:
        return 1 if arm in ("dram", "nvme") else self._study.nodes

    @contextmanager
    def _empty_directories(self) -> Iterator[list[str]]:
        """New folders within the given ones, so that nothing of the user's is touched. A paced model goes there too."""
        with ExitStack() as made:
            directories = []
            for name in self._study.cache_dirs:
                parent = Path(name).expanduser().absolute()
                try:
                    parent.mkdir(parents=True, exist_ok=True)
                    directories.append(made.enter_context(tempfile.TemporaryDirectory(prefix="arm-", dir=parent)))
                except OSError as error:
                    raise SetupError(f"Cannot use {parent} as a cache directory: {error.strerror}.") from None
            if self._pace:
                write_model(self._pace, _paced_folder(directories))
                (_paced_folder(directories) / STEPS_FOLDER).mkdir()
            yield directories


def _paced_folder(directories: Sequence[str]) -> Path:
    return Path(directories[0], "paced-model")


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds a Ctrl-C back until the end."""
    held = []
    before = signal.signal(signal.SIGINT, lambda *_: held.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if held:
        raise KeyboardInterrupt


def _is_ready(arm: ArmName, url: str, processes: Processes) -> bool:
    if arm not in _PLAIN_ARMS:
        return "kvgrid is serving" in processes.output(arm)  # /health answers with the first replica
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False
