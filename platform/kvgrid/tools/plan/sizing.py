"""Finds the size of a model's KV: from vLLM where it can, and otherwise by a guess."""

from collections.abc import Callable

from kvgrid.tools.plan.ask_vllm import TIMEOUT_S, NoAnswerError, ask_vllm
from kvgrid.tools.plan.guess import guess_kv_shape
from kvgrid.tools.plan.kv_shape import KvShape
from kvgrid.tools.plan.model_files import ModelFiles
from kvgrid.tools.plan.options import PlanOptions
from kvgrid_cache.types.errors import SetupError


def find_kv_shape(files: ModelFiles, options: PlanOptions, chunk_tokens: int, tell: Callable[[str], None]) -> KvShape:
    """Calls `tell` with a line for the user before it waits for vLLM."""
    if options.guess:
        reason = "--guess keeps kvgrid plan from asking vLLM."
    elif not files.config.get("architectures"):
        reason = "vLLM cannot build a model whose config has no `architectures`."
    else:
        tell(f"Asking vLLM for the model's KV layout, for {TIMEOUT_S} s at most. --guess skips this.")
        try:
            return ask_vllm(files, options, chunk_tokens)
        except NoAnswerError as error:
            reason = str(error)
    if options.engine_args:
        reason += " A guess ignores the flags after --."
    try:
        return guess_kv_shape(files.whole_config, reason, options.kv_dtype, options.tensor_parallel)
    except SetupError as error:
        raise SetupError(f"{error} {reason}") from None
