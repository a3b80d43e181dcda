"""Builds vLLM's real model classes on the meta device, where tensors have shapes and no memory."""

from collections.abc import Callable, Sequence
from unittest.mock import MagicMock, patch

import torch
from torch.distributed import _symmetric_memory
from torch.overrides import TorchFunctionMode
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed.parallel_state import single_pp_stage
from vllm.model_executor.model_loader import BaseModelLoader, get_model, register_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu.spec_decode import init_speculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.workspace import init_workspace_manager

from kvgrid.engine.patches.without_gpu import pretend_ranks
from kvgrid.engine.without_gpu.h100 import idle_streams

_META = torch.device("meta")
_LOAD_FORMAT = "kvgrid_meta"


class _NoWeights(BaseModelLoader):
    """Builds a model or a draft, and reads no weights."""

    def download_model(self, model_config: ModelConfig) -> None:
        pass

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        pass

    def load_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> torch.nn.Module:
        with set_default_torch_dtype(model_config.dtype):
            return initialize_model(vllm_config, prefix=prefix, model_config=model_config)


register_model_loader(_LOAD_FORMAT)(_NoWeights)


class _CudaIsMeta(TorchFunctionMode):
    """Sends the tensors that a layer puts on a GPU by name to the meta device."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if function is torch.Tensor.cuda:
            return args[0]
        options = dict(kwargs or {})
        device = options.get("device")
        if isinstance(device, int) or _is_cuda(device):
            options["device"] = _META
        if options.get("pin_memory"):
            options["pin_memory"] = False
        if function is torch.Tensor.to:
            args = [_META if _is_cuda(argument) else argument for argument in args]
        return function(*args, **options)


def build_stage(config: VllmConfig, stage: int) -> None:
    """Builds one rank's part of a pipeline stage, as a GPU worker would. Its layers register themselves in `config`."""
    pretend_ranks(config.parallel_config, stage)
    idle_streams()
    init_workspace_manager(_META)
    config.load_config = LoadConfig(load_format=_LOAD_FORMAT)
    is_last_stage = stage == config.parallel_config.pipeline_parallel_size - 1
    with set_current_vllm_config(config):
        with _META, _CudaIsMeta(), patch.multiple(_symmetric_memory, empty=torch.empty, rendezvous=MagicMock()):
            model = get_model(vllm_config=config)
            if config.speculative_config is not None and is_last_stage:
                _build_draft(config, model)
        current_platform.update_block_size_for_backend(config)


def _build_draft(config: VllmConfig, target: torch.nn.Module) -> None:
    config.speculative_config.draft_load_config = None
    speculator = init_speculator(config, _META, req_states=MagicMock())
    if isinstance(speculator, DraftModelSpeculator):
        with single_pp_stage():
            speculator.load_model(target)


def _is_cuda(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")
