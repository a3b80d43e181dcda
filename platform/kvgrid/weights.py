"""Finds a model's files, and digests their content."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from kvgrid.config.settings import ModelSettings
from kvgrid_cache.disk.mounts import mount_of
from kvgrid_cache.types.errors import SetupError

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_COMPANIONS = (
    ".py",
    ".index.json",
    "quant_config.json",
    "quantize_config.json",
    "processor_config.json",
    "adapter_config.json",
)
"""Files that change what the weights compute, and are not part of the resolved model config."""
_CONFIG_FILES = ("config.json", "params.json")
_MEMO_FILE = "weights-1.json"
"""Maps the `file_stamp` of each file that was read to its digest."""
_MAX_MEMO_ENTRIES = 512
_DIGEST_THREADS = 8
_NS_PER_S = 10**9
_CLOCK_TICK_S = 0.02
"""File times advance in ticks of at most 10 ms, so two writes in one tick leave the same stamp."""
_FILE_SYSTEMS_WITH_CTIME = frozenset(
    {"ext3", "ext4", "xfs", "btrfs", "bcachefs", "zfs", "f2fs", "tmpfs"}
    | {"nfs", "nfs4", "ceph", "gpfs", "wekafs", "lustre", "fuse.ceph-fuse", "fuse.glusterfs", "fuse.juicefs"}
)
_PASS_THROUGH_FILE_SYSTEMS = frozenset({"overlay", "virtiofs"})
"""They report the times of another file system, which may be an image."""
_STREAMER_MODULES = {
    "s3": "runai_model_streamer_s3",
    "gs": "runai_model_streamer_gcs",
    "az": "runai_model_streamer_azure",
}
"""By a URL's scheme, the optional package through which vLLM reads it."""
_TOKEN_VARIABLE = "HF_TOKEN"


class UnknownWeights(Exception):
    """Says why the content of a model's weights cannot be identified."""


def is_local_path(model: str) -> bool:
    """Whether `model` can only be a path, and not a Hugging Face name or a URL."""
    if "://" in model:
        return False
    return model.startswith(("/", ".", "~")) or model.count("/") > 1


def uses_modelscope() -> bool:
    """Whether vLLM looks a model's name up on ModelScope, in place of Hugging Face."""
    return os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true")


@contextmanager
def hub_token(settings: ModelSettings) -> Iterator[None]:
    """Puts the model's `hf_token` into the environment of this process, and of those that it starts meanwhile.

    vLLM passes that flag on only when it fetches a config, and not for the tokenizer or the weights.
    """
    token = settings.flags.hf_token
    if token is None:
        yield
        return
    previous = os.environ.get(_TOKEN_VARIABLE)
    os.environ[_TOKEN_VARIABLE] = token
    try:
        yield
    finally:
        if previous is None:
            del os.environ[_TOKEN_VARIABLE]
        else:
            os.environ[_TOKEN_VARIABLE] = previous


def fetch_model(settings: ModelSettings, weights: bool) -> None:
    """Raises `SetupError` if the model does not exist, before vLLM spends a minute finding that out.

    From Hugging Face it downloads the model's config, and with `weights` its weights too. For an object store or
    ModelScope it checks only that the package which vLLM needs is installed.
    """
    _check_packages(settings.model)
    path = Path(settings.model)
    if path.is_dir() and not any((path / name).exists() for name in _CONFIG_FILES):
        raise SetupError(f"The model folder {path} has no config.json.")
    left_to_vllm = "://" in settings.model or ":" in path.name  # a URL, or a name such as `org/model:Q4_K_M`
    if path.exists() or left_to_vllm:
        return
    if is_local_path(settings.model):
        raise SetupError(f"The model folder {settings.model} does not exist.")
    if uses_modelscope():
        return
    from huggingface_hub import snapshot_download

    flags = settings.flags
    patterns = list(_CONFIG_FILES)
    if weights and flags.load_format == "auto" and flags.download_dir is None:
        patterns += ["model*.safetensors", "model*.index.json"]
    try:
        snapshot_download(settings.model, revision=flags.revision, allow_patterns=patterns, token=flags.hf_token)
    except Exception as error:
        raise SetupError(
            f"Cannot find the model {settings.model!r}: it is not a folder here, and Hugging Face did not supply it "
            f"({type(error).__name__}). Check the name and the network, and set HF_TOKEN for a gated model."
        ) from error


def _check_packages(model: str) -> None:
    scheme, is_url, _ = model.lower().partition("://")
    if is_url and scheme in _STREAMER_MODULES and find_spec(_STREAMER_MODULES[scheme]) is None:
        raise SetupError(f"vLLM reads {scheme}:// models with the Run:ai streamer. Run: pip install 'vllm[runai]'")
    if uses_modelscope() and find_spec("modelscope") is None:
        raise SetupError("VLLM_USE_MODELSCOPE is set, and ModelScope is not installed. Run: pip install modelscope")


def model_files(settings: ModelSettings) -> list[Path]:
    flags = settings.flags
    return find_files(settings.model, flags.revision, flags.download_dir)


def find_files(model: str, revision: str | None, download_dir: str | None) -> list[Path]:
    """The files on this node that decide what the model computes. Empty if they cannot be found."""
    root = Path(model)
    if root.is_file():
        return [root]
    if not root.is_dir():
        from huggingface_hub import try_to_load_from_cache

        try:
            config = try_to_load_from_cache(model, "config.json", revision=revision)
        except ValueError:  # Hugging Face allows no such name
            return []
        if not isinstance(config, str):
            return []
        root = Path(config).parent
        if download_dir is not None:
            snapshot = root.parts[-3:]  # models--ORG--NAME/snapshots/COMMIT
            root = Path(download_dir, *snapshot)
    return files_in(root)


def files_in(root: Path) -> list[Path]:
    """The files that decide what the model or adapter in `root` computes. Empty if no weights are among them."""
    files = sorted(path for path in root.glob("*") if path.name.endswith(_WEIGHTS + _COMPANIONS) and path.is_file())
    has_weights = any(path.name.endswith(_WEIGHTS) for path in files)
    return files if has_weights else []


def companions_in(root: Path) -> list[Path]:
    """The files in `root` that change what a model's weights compute."""
    return sorted(path for path in root.glob("*") if path.name.endswith(_COMPANIONS) and path.is_file())


def has_weights_in_subfolders(root: Path) -> bool:
    return any(path.name.endswith(_WEIGHTS) for path in root.glob("*/*"))


def file_stamp(path: Path) -> str:
    """A string that changes whenever the content may have changed, because no program can set a file's ctime back."""
    return _stamp(path.stat())


def digest_files(files: list[Path], memo_directory: Path | None) -> dict[str, str]:
    """Each file's SHA-256 by name. Digests are remembered in `memo_directory`, so a restart reads no weights."""
    memo = {} if memo_directory is None else _read_memo(memo_directory)
    new_entries: dict[str, str] = {}

    def digest(path: Path) -> str:
        # The stamp is that of the open file: a link may meanwhile be pointed at other weights.
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if memo_directory is None or not _has_true_ctime(path, status):
                return hashlib.file_digest(file, "sha256").hexdigest()
            stamp = _stamp(status)
            if stamp in memo:
                return str(memo[stamp])
            time.sleep(_CLOCK_TICK_S)  # from now on, a write changes the stamp
            new_entries[stamp] = hashlib.file_digest(file, "sha256").hexdigest()
            return new_entries[stamp]

    with ThreadPoolExecutor(_DIGEST_THREADS) as pool:
        digests = {path.name: value for path, value in zip(files, pool.map(digest, files), strict=True)}
    if memo_directory is not None and new_entries:
        _write_memo(memo_directory, memo | new_entries)
    return digests


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _has_true_ctime(path: Path, status: os.stat_result) -> bool:
    """Whether the file's ctime is the moment of its last change. Otherwise other weights may have the same stamp.

    An image's builder chooses its times, usually in whole seconds. squashfs, EROFS and mounts of object stores keep no
    ctime, and report the mtime in its place. FAT may report when the file was created.
    """
    if status.st_ctime_ns % _NS_PER_S == 0:
        return False
    kind = mount_of(path).kind
    if kind in _PASS_THROUGH_FILE_SYSTEMS:
        return status.st_ctime_ns != status.st_mtime_ns
    return kind in _FILE_SYSTEMS_WITH_CTIME


def _read_memo(directory: Path) -> dict[str, str]:
    """A missing or damaged memo counts as empty."""
    try:
        return dict(json.loads((directory / _MEMO_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _write_memo(directory: Path, memo: dict[str, str]) -> None:
    """Replaces the memo atomically. A failure is ignored, since it only makes the next start read the weights."""
    newest = dict(list(memo.items())[-_MAX_MEMO_ENTRIES:])
    draft = directory / f"{_MEMO_FILE}.{os.getpid()}"
    with suppress(OSError):
        draft.touch(mode=0o600)
        draft.write_text(json.dumps(newest))
        draft.replace(directory / _MEMO_FILE)
