"""Has vLLM lay out a model's KV cache, in a process of its own that needs no GPU and no weights."""

import json
import os
import subprocess
import sys
import tempfile
from math import ceil
from pathlib import Path

from kvgrid.engine.without_gpu.report import KvReport
from kvgrid.tools.plan.kv_shape import KvShape, Window
from kvgrid.tools.plan.model_files import ModelFiles
from kvgrid.tools.plan.options import PlanOptions

TIMEOUT_S = 300
_COMMAND = (sys.executable, "-m", "kvgrid.engine.without_gpu")
_FLAGS_BY_KV_DTYPE = {
    "auto": [],
    "fp8": ["--kv-cache-dtype", "fp8"],
    # An unquantised KV has the model's dtype. The second flag overrides a checkpoint that asks for a quantised one.
    "bfloat16": ["--dtype", "bfloat16", "--kv-cache-dtype", "bfloat16"],
    "float16": ["--dtype", "float16", "--kv-cache-dtype", "float16"],
    "float32": ["--dtype", "float32"],
}
_CHUNKED_ATTENTION_MANAGER = "ChunkedLocalAttentionManager"
"""Its layers have a window, but vLLM stores every chunk of them."""
_MAX_CAUSE_CHARACTERS = 300


class NoAnswerError(Exception):
    """vLLM did not give a layout. The message is a sentence for the user that says why."""


def ask_vllm(files: ModelFiles, options: PlanOptions, chunk_tokens: int) -> KvShape:
    """Takes tens of seconds, and `TIMEOUT_S` at most."""
    kv_dtype = options.kv_dtype
    flags = ["--chunk-tokens", str(chunk_tokens), "--tensor-parallel-size", str(options.tensor_parallel)]
    flags += _FLAGS_BY_KV_DTYPE[kv_dtype]
    flags += options.engine_args
    flags.append("--no-trust-remote-code")  # it comes last, and so overrides a file that --config names
    try:
        report = _run(files, flags)
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"vLLM did not answer within {TIMEOUT_S} s.") from None
    except OSError as error:
        raise NoAnswerError(f"vLLM could not be started: {error.strerror}.") from None
    shape = _shape_of(report)
    if kv_dtype not in ("auto", shape.kv_dtype):
        raise NoAnswerError(f"vLLM would keep this model's KV as {report['kv_dtype']}, and not as {kv_dtype}.")
    return shape


def _run(files: ModelFiles, flags: list[str]) -> KvReport:
    """vLLM gets a copy of the config files alone and may not use the Hub, so it has no code of the model's to run."""
    with tempfile.TemporaryDirectory(prefix="kvgrid-plan-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch, "model")
        folder.mkdir()
        files.write_to(folder)
        environment = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "PYTHONSAFEPATH": "1",  # the working directory may be the model's folder, so import nothing from it
            "TMPDIR": scratch,  # a process that is killed leaves no files behind
        }
        process = subprocess.run(
            [*_COMMAND, str(folder), *flags],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
            check=False,
        )
    if process.returncode:
        raise NoAnswerError(_why_it_failed(process, folder))
    try:
        report: KvReport = json.loads(process.stdout)
    except ValueError:
        raise NoAnswerError("vLLM's answer is not JSON.") from None
    return report


def _why_it_failed(process: subprocess.CompletedProcess[str], folder: Path) -> str:
    if process.returncode < 0:
        return f"vLLM was ended by signal {-process.returncode}."
    last_line = process.stderr.strip().rpartition("\n")[2]
    if "trust_remote_code" in last_line:
        return "vLLM needs the model's own code for it, which kvgrid plan never runs."
    cause = last_line.removeprefix(f"Cannot build {folder}: ").replace(str(folder), "MODEL") or "it gave no reason"
    if len(cause) > _MAX_CAUSE_CHARACTERS:
        cause = cause[:_MAX_CAUSE_CHARACTERS] + " [...]"
    return f"vLLM could not build it: {cause.rstrip('.')}."


def _shape_of(report: KvReport) -> KvShape:
    full_bytes_per_token = 0.0
    windows = []
    states = []
    for group in report["groups"]:
        chunk_tokens = group["chunk_tokens"]
        chunk_bytes = group["chunk_bytes"]
        if not (chunk_tokens and chunk_bytes):
            continue
        bytes_per_token = chunk_bytes / chunk_tokens
        if group["kind"] == "recurrent":
            states.append(Window(chunk_tokens, bytes_per_token, chunk_tokens))
        elif group["window_tokens"] and group["manager"] != _CHUNKED_ATTENTION_MANAGER:
            windows.append(Window(group["window_tokens"], bytes_per_token, chunk_tokens))
        else:
            full_bytes_per_token += bytes_per_token
    kv_dtype = report["kv_dtype"]
    return KvShape(
        attention=report["attention"],
        kv_dtype="fp8" if kv_dtype.startswith("fp8") else kv_dtype,  # the plan has one name for all FP8 formats
        hidden_size=report["hidden_size"],
        full_bytes_per_token=ceil(full_bytes_per_token),
        windows=windows,
        states=states,
        bypass=report["bypass"],
        notes=[],
        guess=None,
    )
