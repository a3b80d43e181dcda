"""The `overhead` stage: `benchmarks.no_reuse`, held to its limit."""

from pathlib import Path

from benchmarks.gpu_check import models
from benchmarks.gpu_check.options import Options
from benchmarks.gpu_check.results import Outcome, at_most
from benchmarks.no_reuse import Load, both_servers, measure

_MAX_LATENCY_RATIO = 1.05
_GPU_LOAD = Load(concurrency=8, prompt_tokens=2048, output_tokens=128, rounds=12, seconds=60)
_REHEARSAL_LOAD = Load(concurrency=8, prompt_tokens=2048, output_tokens=32, rounds=2, seconds=60)
_FLAGS = ["--max-model-len=4096"]
_SHARED_GPU_FLAGS = ["--gpu-memory-utilization=0.4", f"--kv-cache-memory-bytes={4 << 30}"]
"""With a fixed KV cache vLLM does not profile the GPU's memory, which the other engine's start would upset."""


def run(options: Options, scratch: Path) -> Outcome:
    model = models.timed_model(options, scratch / "model")
    load = _GPU_LOAD if options.on_gpu else _REHEARSAL_LOAD
    flags = _FLAGS + (_SHARED_GPU_FLAGS if options.on_gpu else []) + model.flags
    section = {"model": str(model.folder), "engine_args": flags, "threads": None if options.on_gpu else 1}
    cache = {"dirs": options.cache_dir, "dram": "8GiB", "disk": "16GiB"}
    with both_servers(section, cache, options.on_gpu, scratch) as (ours, plain):
        found = measure(ours, plain, load)
    setup = (
        f"{model.description} kvgrid and plain vLLM in {found.rounds} alternating rounds, each of {load.concurrency} "
        f"new prompts at once, with {load.prompt_tokens:,} tokens in and {load.output_tokens} out."
    )
    check = at_most("Latency, in times plain vLLM's", found.latency_ratio, _MAX_LATENCY_RATIO, needs_gpu=True)
    figures = {
        "Latency, s": found.latency_s,
        "Latency of plain vLLM, s": found.plain_latency_s,
        "Latency added, %, low end of the 90% interval": 100 * (found.latency_interval[0] - 1),
        "Latency added, %, high end of the 90% interval": 100 * (found.latency_interval[1] - 1),
        "Throughput, % of plain vLLM's": 100 * found.throughput_ratio,
        "TTFT of a short prompt, ms": 1000 * found.ttft_s,
        "TTFT of a short prompt on plain vLLM, ms": 1000 * found.plain_ttft_s,
    }
    return Outcome(setup, [check], figures)
