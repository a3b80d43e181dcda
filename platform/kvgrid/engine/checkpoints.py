"""Identifies the weights that an engine loads, as vLLM's resolved config names them."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple, Protocol

from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.transformers_utils.runai_utils import is_runai_obj_uri

from kvgrid.engine.identity import CHOSEN_FILES, draft_model, model_members
from kvgrid.engine.patches.loader import loaded_files
from kvgrid.engine.weight_objects import list_weights
from kvgrid.weights import (
    UnknownWeights,
    companions_in,
    digest_files,
    file_stamp,
    find_files,
    has_weights_in_subfolders,
    uses_modelscope,
)

_MODELSCOPE_LOAD_FORMATS = ("auto", "hf", "safetensors", "pt", "mistral")
"""For these, vLLM's loader takes the weights from ModelScope's cache."""
_USUAL_LOAD_FORMATS = ("auto", "hf", "pt")
"""The first that finds weights in a folder picks its usual set. A training_args.bin hides .pt files from `auto`."""
_CHANGED = "the weight files changed while the engine was loading them"


class WeightDigests(NamedTuple):
    """What identifies the content of each weight file, by the file's name."""

    target: dict[str, str]
    draft: dict[str, str]
    """Empty unless a draft model has files of its own."""


class _Checkpoint(Protocol):
    """The files of one model. Its constructor notes their state before the engine loads them."""

    def digests(self, memo_directory: Path | None) -> dict[str, str]:
        """Raises `UnknownWeights` if the files may not be those that the engine has loaded."""


class EngineWeights:
    """Make it before the engine loads its weights, and call `digests` afterwards. Both calls block."""

    def __init__(self, config: VllmConfig) -> None:
        self._model = json.dumps(model_members(config.model_config), sort_keys=True, default=str)
        self._target = _checkpoint(config.model_config, config.load_config)
        self._draft: _Checkpoint = _NoFiles()
        draft = draft_model(config)
        if draft is None:
            return
        draft_load = config.speculative_config.draft_load_config or config.load_config
        is_in_target = _source(draft) == _source(config.model_config) and draft_load is config.load_config
        if not is_in_target:  # the layers of MTP usually are
            self._draft = _checkpoint(draft, draft_load)

    def digests(self, memo_directory: Path | None) -> WeightDigests:
        """Raises `UnknownWeights` with the reason why the engine must bypass the cache."""
        target = self._target.digests(memo_directory)
        try:
            return WeightDigests(target, self._draft.digests(memo_directory))
        except UnknownWeights as reason:
            raise UnknownWeights(f"for the draft model, {reason}") from None

    def model_digest(self, digests: WeightDigests) -> str:
        """Equal on two nodes that have loaded the same weights with the same config."""
        identity = json.dumps([self._model, digests], sort_keys=True)
        return hashlib.sha256(identity.encode()).hexdigest()


class _Source(NamedTuple):
    """Where vLLM reads a model's weights."""

    location: str
    """A path, a URL or a name on a hub."""
    revision: str | None


class _NoFiles:
    """A model that reads no files: it has dummy weights, or those of another model."""

    def digests(self, memo_directory: Path | None) -> dict[str, str]:
        return {}


class _LocalFiles:
    """A model in a folder of this node. That folder may be in a hub's cache."""

    def __init__(self, source: _Source, load: LoadConfig) -> None:
        self._source = source
        self._download_dir = load.download_dir
        self._load_format = load.load_format
        self._stamps_before_load = _stamps(self._find())

    def digests(self, memo_directory: Path | None) -> dict[str, str]:
        files = self._find()
        if not files:
            raise UnknownWeights("the model's weight files cannot be found, so their content cannot be part of the key")
        is_one_file = Path(self._source.location).is_file()
        choice = {} if is_one_file else _choice_of_files(files, self._load_format)
        digests = digest_files(files, memo_directory) | choice
        # There are no earlier stamps if the engine itself downloaded the files.
        if self._stamps_before_load and self._stamps_before_load != _stamps(files):
            raise UnknownWeights(_CHANGED)
        return digests

    def _find(self) -> list[Path]:
        return find_files(self._source.location, self._source.revision, self._download_dir)


class _Objects:
    """A model in an object store. vLLM streams its weights, and reads its other files from copies on this node."""

    def __init__(self, url: str, copies: Path) -> None:
        self._url = url
        self._copies = copies
        self._weights = list_weights(url)
        self._companions = self._digest_companions()

    def digests(self, memo_directory: Path | None) -> dict[str, str]:
        if list_weights(self._url) != self._weights or self._digest_companions() != self._companions:
            raise UnknownWeights(_CHANGED)
        return {name: listed.content for name, listed in self._weights.items()} | self._companions

    def _digest_companions(self) -> dict[str, str]:
        """Their stamps would not do, since every gateway and replica that starts on this node copies them anew."""
        return digest_files(companions_in(self._copies), None)


class _Unidentified:
    """A model that the engine serves, although its weights cannot be identified."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def digests(self, memo_directory: Path | None) -> dict[str, str]:
        raise UnknownWeights(self._reason)


def _choice_of_files(files: list[Path], load_format: str) -> dict[str, str]:
    """What the digests of a folder's files leave open: which of several sets of weights in it the engine has loaded.

    Empty for the usual set, so that it keeps its released namespace. Raises `UnknownWeights` if those digests may not
    cover the loaded files.
    """
    folder = files[0].parent
    usual = _usual_files(folder)
    loaded = loaded_files(folder, load_format) or usual
    not_digested = set(loaded) - {path.name for path in files}
    if not_digested or (not loaded and has_weights_in_subfolders(folder)):
        raise UnknownWeights("the model's weights lie in subfolders or unusual files, which the key does not cover")
    return {} if loaded == usual or not usual else {CHOSEN_FILES: " ".join(loaded)}


def _usual_files(folder: Path) -> list[str]:
    for load_format in _USUAL_LOAD_FORMATS:
        if files := loaded_files(folder, load_format):
            return files
    return []


def _checkpoint(model: ModelConfig, load: LoadConfig) -> _Checkpoint:
    if load.load_format == "dummy":
        return _NoFiles()
    source = _source(model)
    try:
        if is_runai_obj_uri(source.location):
            return _Objects(source.location, Path(model.model))
        if uses_modelscope() and not Path(source.location).exists():
            source = _download_from_modelscope(source, load)
    except UnknownWeights as reason:
        return _Unidentified(str(reason))
    return _LocalFiles(source, load)


def _download_from_modelscope(source: _Source, load: LoadConfig) -> _Source:
    """Makes the call that vLLM's loader will make. ModelScope updates files in place, which must precede the stamps."""
    from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

    if load.load_format not in _MODELSCOPE_LOAD_FORMATS:
        raise UnknownWeights(
            f"kvgrid cannot find the files that the load format {load.load_format} takes from ModelScope"
        )
    return _Source(maybe_download_from_modelscope(source.location, source.revision), revision=None)


def _source(model: ModelConfig) -> _Source:
    """vLLM resolves a branch on Hugging Face to a commit, and loads that commit even if the branch then moves."""
    commit = getattr(model.revision, "resolved", None)
    return _Source(model.model_weights or model.model, commit or model.revision)


def _stamps(files: list[Path]) -> dict[Path, str]:
    return {path: file_stamp(path) for path in files}
