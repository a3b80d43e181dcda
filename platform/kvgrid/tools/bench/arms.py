"""The set-ups that a study compares. Each starts on this machine with an empty cache and the same budgets."""

import json
import os
import secrets
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx

from kvgrid.cluster.gpus import visible_gpus
from kvgrid.config.settings import DEFAULT_MODEL, ModelSettings, Settings
from kvgrid.engine.environment import cpu_threads, prepare_process
from kvgrid.paced.catalogue import named_pace
from kvgrid.paced.folder import write_model
from kvgrid.paced.steps import STEPS_FOLDER
from kvgrid.tools.bench.client import UNKNOWN_TIER, Target
from kvgrid.tools.bench.empty_places import empty_folder, empty_shared_tier
from kvgrid.tools.bench.study import ArmName, Study
from kvgrid.tools.up.overrides import override
from kvgrid.tools.up.preflight import check_machine
from kvgrid.tools.up.processes import Processes, free_port
from kvgrid.weights import fetch_model
from kvgrid_cache.dram.arena import require_shared_memory
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_BLOCK_TOKENS = 16
_START_TIMEOUT_S = 3600.0
_STOP_TIMEOUT_S = 45.0
_ARENA_WAIT_S = 1800.0
"""vLLM's own tiers pin their memory before they serve, so kvgrid's arms do too."""
_PLAIN_ARMS = ("hbm", "vllm-dram", "vllm-fs")
"""These run `vllm serve`, with no kvgrid."""
_ONE_NODE_ARMS = ("dram", "nvme", "shared")
_ROUTER_ARMS = ("round-robin", "least-loaded", "prefix-affinity")
_PACED_TIERS_MODULE = "kvgrid.engine.paced.vllm_tiers"


class Launch(NamedTuple):
    """How to start one server process."""

    command: list[str]
    environment: dict[str, str]
    port: int


class Arms:
    """Checks, starts and stops the servers of a study's arms."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._pace = named_pace(study.pace) if study.pace else None
        self._gpus = [] if self._pace else visible_gpus()
        self._engine_id = f"kvgrid-bench-{secrets.token_hex(8)}"
        self._model = self._model_settings()

    def check(self) -> None:
        """Raises SetupError for what would otherwise stop a later arm, after the earlier ones have run."""
        needed_gpus = self._model.flags.gpus * self._model.replicas
        if self._gpus and len(self._gpus) < needed_gpus:
            raise SetupError(f"The replicas need {needed_gpus} GPUs, and this machine has {len(self._gpus)}.")
        for arm in self._study.arms:
            if arm in _PLAIN_ARMS:
                self._check_plain_arm(arm)
            else:
                self._check_kvgrid_arm(arm)
        if self._pace is None:
            fetch_model(self._model, weights=True)

    @contextmanager
    def running(self, arm: ArmName, logs: Path) -> Iterator[Target]:
        """Starts the arm, and waits until it serves. On exit it stops the arm and deletes its cache.

        Use it on the main thread, since it sets a signal handler.
        """
        with ExitStack() as cleanup:
            directories = cleanup.enter_context(self._empty_directories())
            shared = cleanup.enter_context(self._empty_shared_tier(arm))
            processes = Processes(logs)
            try:
                is_plain = arm in _PLAIN_ARMS
                launches = self.plain(arm, directories) if is_plain else [self._kvgrid(arm, directories, shared)]
                urls = _start_servers(arm, launches, processes, logs)
                yield Target(
                    arm=arm,
                    urls=urls,
                    gpus=self._model.replicas * self._model.flags.gpus if self._gpus else 0,
                    unnamed_tier=Tier.HBM.value if arm == "hbm" else UNKNOWN_TIER,
                    steps_folder=_paced_folder(directories) / STEPS_FOLDER if self._pace else None,
                )
            finally:
                with _uninterrupted():
                    processes.ask_to_stop(_STOP_TIMEOUT_S)
                    processes.stop()
                    # A vLLM that was killed leaves its DRAM tier behind.
                    for leftover in Path("/dev/shm").glob(f"vllm_offload_{self._engine_id}*"):
                        leftover.unlink(missing_ok=True)
                    cleanup.close()

    def settings(self, arm: ArmName, directories: Sequence[str], shared: str | None = None) -> Settings:
        """The config of an arm that runs kvgrid.

        The study's budgets are the whole machine's, so the nodes divide them. `kvgrid up` scales them for a paced
        model. A `shared` tier takes the place of the drives, and gets their budget.
        """
        study = self._study
        nodes = self._nodes(arm)
        cache = {
            "dirs": directories,
            "dram": study.dram // nodes,
            "disk": 0 if arm == "dram" or shared else study.disk // nodes,
            "shared": shared,
            "shared_size": study.disk if shared else None,
            "chunk_tokens": study.chunk_tokens,
            "arena_wait_s": _ARENA_WAIT_S,
            "simulated_read_rate": None if study.drive_rate is None else study.drive_rate // nodes,
        }
        model = self._model.model_copy(update={"model": self._model_name(directories)})
        routing = arm.replace("-", "_") if arm in _ROUTER_ARMS else "cache_aware"
        return Settings.parse({"models": [model], "cache": cache, "routing": routing})

    def plain(self, arm: ArmName, directories: Sequence[str]) -> list[Launch]:
        """One `vllm serve` for each replica of an arm that runs no kvgrid."""
        launches = []
        for replica in range(self._model.replicas):
            port = free_port()
            command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", self._model_name(directories)]
            command += ["--host=127.0.0.1", f"--port={port}", "--enable-prompt-tokens-details"]
            command += ["--disable-uvicorn-access-log", *self._model.engine_args]
            if arm != "hbm":
                transfer_config = {
                    "kv_connector": "OffloadingConnector",
                    "kv_role": "kv_both",
                    "kv_connector_extra_config": self._vllm_tiers(arm, directories),
                    "engine_id": f"{self._engine_id}-{replica}",
                }
                command.append(f"--kv-transfer-config={json.dumps(transfer_config)}")
            launches.append(Launch(command, self._plain_environment(replica), port))
        return launches

    def _model_settings(self) -> ModelSettings:
        study = self._study
        flags = []
        if study.context_tokens:
            flags.append(f"--max-model-len={study.context_tokens}")
        if study.hbm_tokens:
            blocks = study.hbm_tokens // _BLOCK_TOKENS + 1  # vLLM keeps one block empty
            flags += [f"--block-size={_BLOCK_TOKENS}", f"--num-gpu-blocks-override={blocks}"]
        if self._pace:
            flags.append(f"--served-model-name={self._pace.served_name}")
        model = study.model or DEFAULT_MODEL
        if Path(model).exists():
            model = str(Path(model).absolute())
        return ModelSettings(model=model, replicas=study.replicas, engine_args=flags + study.engine_args)

    def _check_plain_arm(self, arm: ArmName) -> None:
        if arm != "hbm" and not (self._gpus or self._pace):
            raise SetupError(f"The {arm} arm needs a GPU, as vLLM's own tiers do, or --pace.")
        if arm == "vllm-fs":
            dram = self._study.dram
            require_shared_memory(self._pace.shrink(dram) if self._pace else dram)

    def _check_kvgrid_arm(self, arm: ArmName) -> None:
        if arm in _ROUTER_ARMS and self._study.replicas < 2:
            raise SetupError(f"The {arm} arm has nothing to choose between: use --replicas 2 or more.")
        if self._nodes(arm) > 1 and not shutil.which("redis-server"):
            raise SetupError(f"The {arm} arm has several nodes, which need redis-server on PATH.")
        with self._empty_directories() as directories, self._empty_shared_tier(arm) as shared:
            # With nothing to override, this gives the settings as `kvgrid up` will serve them.
            as_served = override(self.settings(arm, directories, shared).model_dump(), {}, {}, {}, [])
            check_machine(as_served, "127.0.0.1", free_port(), self._nodes(arm))

    def _plain_environment(self, replica: int) -> dict[str, str]:
        gpus_per_replica = self._model.flags.gpus
        threads = None if self._gpus else cpu_threads(gpus_per_replica * self._model.replicas)
        environment = dict(os.environ)
        prepare_process(bool(self._gpus), threads, environment)
        first_gpu = replica * gpus_per_replica
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus[first_gpu : first_gpu + gpus_per_replica])
        environment.setdefault("NCCL_SOCKET_IFNAME", "lo")
        return environment

    def _vllm_tiers(self, arm: ArmName, directories: Sequence[str]) -> JsonObject:
        """The config of vLLM's own tiers. Its `fs` tier has no budget, and one directory that all replicas share."""
        tiers: JsonObject = {
            "cpu_bytes_to_use": self._study.dram // self._model.replicas,
            "block_size": self._study.chunk_tokens,
        }
        file_tier: JsonObject = {"type": "fs", "root_dir": directories[0]}
        if self._pace:
            file_tier["type"] = "PacedFileTier"
            file_tier["module_path"] = _PACED_TIERS_MODULE
            file_tier["drive_rate"] = self._study.drive_rate
            tiers["spec_name"] = "PacedDramSpec"
            tiers["spec_module_path"] = _PACED_TIERS_MODULE
        if arm == "vllm-fs":
            tiers["spec_name"] = "PacedTieringSpec" if self._pace else "TieringOffloadingSpec"
            tiers["secondary_tiers"] = [file_tier]
        return tiers

    def _kvgrid(self, arm: ArmName, directories: Sequence[str], shared: str | None) -> Launch:
        config = Path(directories[0], "config.json")
        config.write_text(self.settings(arm, directories, shared).model_dump_json())
        port = free_port()
        command = [sys.executable, "-m", "kvgrid", "up", str(config)]
        command += [f"--port={port}", "--no-dashboard", f"--nodes={self._nodes(arm)}"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KVGRID_")}
        environment["PYTHONUNBUFFERED"] = "1"
        return Launch(command, environment, port)

    def _model_name(self, directories: Sequence[str]) -> str:
        return str(_paced_folder(directories)) if self._pace else self._model.model

    def _nodes(self, arm: ArmName) -> int:
        return 1 if arm in _ONE_NODE_ARMS else self._study.nodes

    def _empty_shared_tier(self, arm: ArmName) -> AbstractContextManager[str | None]:
        if arm != "shared":
            return nullcontext()
        return empty_shared_tier(self._study.shared_dir or self._study.cache_dirs[0])

    @contextmanager
    def _empty_directories(self) -> Iterator[list[str]]:
        """Temporary folders within the study's, so that no file of the user's is touched. One gets the paced model."""
        with ExitStack() as cleanup:
            folders = [empty_folder(name, "a cache directory") for name in self._study.cache_dirs]
            directories = [cleanup.enter_context(folder) for folder in folders]
            if self._pace:
                write_model(self._pace, _paced_folder(directories))
                (_paced_folder(directories) / STEPS_FOLDER).mkdir()
            yield directories


def _paced_folder(directories: Sequence[str]) -> Path:
    return Path(directories[0], "paced-model")


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds a Ctrl-C back until the block has ended."""
    interrupted = False

    def note_interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True

    previous_handler = signal.signal(signal.SIGINT, note_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if interrupted:
        raise KeyboardInterrupt


def _start_servers(arm: ArmName, launches: Sequence[Launch], processes: Processes, logs: Path) -> list[str]:
    """Starts all of them at once, and returns their URLs when all are ready."""
    url_by_name = {}
    for number, launch in enumerate(launches):
        name = f"{arm}-{number}" if number else arm
        url_by_name[name] = f"http://127.0.0.1:{launch.port}"
        processes.start(name, launch.command, launch.environment)
    for name, url in url_by_name.items():
        try:
            processes.wait_until(name, partial(_is_ready, arm, url, processes), _START_TIMEOUT_S)
        except SetupError as error:
            raise SetupError(f"{error}\nIts output is in {logs / name}.log") from None
    return list(url_by_name.values())


def _is_ready(arm: ArmName, url: str, processes: Processes) -> bool:
    if arm not in _PLAIN_ARMS:
        # kvgrid's /health would already answer when the first replica is ready.
        return "kvgrid is serving" in processes.output(arm)
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False
