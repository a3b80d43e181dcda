"""Asks vLLM's loader which files of a folder it takes the weights from. It has no public way to say so."""

from pathlib import Path

from vllm.config import LoadConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader


def loaded_files(folder: Path, load_format: str) -> list[str]:
    """Their paths within `folder`. Empty if vLLM's default loader finds none, or does not have this format."""
    loader = DefaultModelLoader(LoadConfig(load_format=load_format))
    try:
        _, files, *_ = loader._prepare_weights(
            str(folder), subfolder=None, revision=None, fall_back_to_pt=True, allow_patterns_overrides=None
        )
    except (OSError, RuntimeError, ValueError):
        return []
    return sorted(str(Path(file).relative_to(folder)) for file in files)
