"""Asks vLLM's loader which files of a folder it takes the weights from. It has no public way to say so."""

import os
from pathlib import Path

from vllm.config import LoadConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.transformers_utils.runai_utils import list_safetensors


def loaded_files(folder: Path, load_format: str) -> list[str]:
    """Their paths within `folder`. Empty if vLLM finds none, or if another loader than these two has this format."""
    if load_format == "runai_streamer":  # unlike the default loader, it ignores the index
        files = list_safetensors(str(folder))
    else:
        files = _files_of_default_loader(folder, load_format)
    return sorted(os.path.relpath(file, folder) for file in files)


def _files_of_default_loader(folder: Path, load_format: str) -> list[str]:
    loader = DefaultModelLoader(LoadConfig(load_format=load_format))
    try:
        _, files, *_ = loader._prepare_weights(
            str(folder), subfolder=None, revision=None, fall_back_to_pt=True, allow_patterns_overrides=None
        )
    except (KeyError, OSError, RuntimeError, ValueError):
        return []
    return list(files)
