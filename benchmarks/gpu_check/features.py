"""The stage of each feature: a prefix from DRAM or disk must give the answer that it gives from the engine's own cache.

A computation from scratch cannot be the reference here, as it is in the `logprobs` stage. It rounds differently, and
that can change an FP8 value, an expert or the tokens that sparse attention picks. A hit in HBM has the same KV as a
restore. If each runs alone, they also run the same kernels on the same shapes.
"""

import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check.feature_models import FEATURES, Feature, write_model
from benchmarks.gpu_check.logprobs import largest_gap
from benchmarks.gpu_check.options import Options
from benchmarks.gpu_check.results import Check, Outcome, at_least, at_most
from benchmarks.server import Server, random_tokens, running_arm
from kvgrid.tools.bench.study import Study
from kvgrid_cache.types.errors import SetupError

_TAIL_TOKENS = 5
"""Less than a block follows a prompt's last chunk, so a hit in HBM is as long as a restore."""
_WRONG_TOKENS = 64
_MIN_TOLERANCE = 0.001
_TOLERANCE_PER_NOISE = 4
_BLOCKS_PER_RECURRENT_BLOCK = 5
"""A model with recurrent layers has large blocks, and gets fewer."""
_MAX_SEQUENCES = 16
"""With recurrent layers, vLLM captures CUDA graphs only if it has a block for each sequence."""


class Load(NamedTuple):
    """The prompts, and an engine whose own cache holds all of them."""

    prompt_chunks: tuple[int, ...]
    generated_tokens: int
    """So many of a prompt's last tokens come from an earlier answer, so that KV which decoding wrote is restored."""
    output_tokens: int
    chunk_tokens: int
    context_tokens: int
    blocks: int
    budget: str
    """Of DRAM, and of the disk."""


class Answer(NamedTuple):
    """The likeliest tokens after a prompt with their logprobs, and the tiers that the prompt came from."""

    tokens: list[int]
    logprobs: list[float]
    cached: dict[str, int]
    accepted: list[int]
    """How many drafted tokens each step accepted. Empty without a drafter."""


GPU_LOAD = Load(
    prompt_chunks=(4, 5, 6, 7, 8, 9),
    generated_tokens=100,
    output_tokens=64,
    chunk_tokens=256,
    context_tokens=8192,
    blocks=2560,
    budget="4GiB",
)
CPU_LOAD = Load(
    prompt_chunks=(3, 5),
    generated_tokens=12,
    output_tokens=8,
    chunk_tokens=32,
    context_tokens=1024,
    blocks=200,
    budget="512MiB",
)


def run(name: str, options: Options, scratch: Path) -> Outcome:
    feature = FEATURES[name]
    folder = scratch / "model"
    if not options.on_gpu and not feature.runs_on_cpu:
        return _build_without_gpu(feature, folder, options)
    load = GPU_LOAD if options.on_gpu else CPU_LOAD
    study = Study.parse(
        {
            "workload": "unique",
            "arms": ["nvme"],
            "model": str(folder),
            "engine_args": engine_flags(feature, folder, options.on_gpu) + options.engine_flags,
            "cache_dirs": options.cache_dir,
            "chunk_tokens": load.chunk_tokens,
            "dram": load.budget,
            "disk": load.budget,
        }
    )
    with running_arm(study, "nvme", scratch) as server:
        server.wait_until_caching()
        checks, figures = compare_with_hbm(server, load, feature)
    return Outcome(f"{feature.description} Random weights, and {len(load.prompt_chunks)} prompts.", checks, figures)


def engine_flags(feature: Feature, folder: Path, on_gpu: bool) -> list[str]:
    """Also writes the model into `folder`."""
    load = GPU_LOAD if on_gpu else CPU_LOAD
    blocks = load.blocks // _BLOCKS_PER_RECURRENT_BLOCK if feature.kind == "recurrent" else load.blocks
    sizes = [f"--max-model-len={load.context_tokens}", f"--num-gpu-blocks-override={blocks}"]
    return [*write_model(feature, folder, on_gpu), *sizes, f"--max-num-seqs={_MAX_SEQUENCES}"]


def compare_with_hbm(server: Server, load: Load, feature: Feature) -> tuple[list[Check], dict[str, float]]:
    """Computes the prompts, and then answers each from HBM, from DRAM and from disk."""
    replica = server.status()["replicas"][0]
    hits = [chunks * replica["chunk_tokens"] for chunks in load.prompt_chunks]

    def answer_each(prompts: list[list[int]]) -> list[Answer]:
        return [_answer(server, replica["id"], prompt, load.output_tokens) for prompt in prompts]

    print("Computing the prompts", flush=True)
    # A model with windows or states resumes only where a prompt ended, and not within an answer.
    prompts = _compute_together(server, replica["id"], hits, load.generated_tokens if feature.kind == "full" else 0)
    references = answer_each(prompts)
    repeats = answer_each(prompts)
    noise = _largest_error(repeats, references)
    tolerance = max(_MIN_TOLERANCE, _TOLERANCE_PER_NOISE * noise)
    checks = [_tier_check("hbm", references + repeats, hits + hits)]
    hbm_tokens = replica["hbm_bytes"] // replica["chunk_bytes"] * replica["chunk_tokens"]
    for tier, cleared in (("dram", ("hbm",)), ("disk", ("hbm", "dram"))):
        print(f"Restoring them from {tier}", flush=True)
        server.clear("hbm")
        _overwrite_hbm(server, replica["id"], hbm_tokens, load.context_tokens - 1)
        server.clear(*cleared)
        answers = answer_each(prompts)
        checks.append(_tier_check(tier, answers, hits))
        checks.append(at_most(f"Largest logprob error, from {tier}", _largest_error(answers, references), tolerance))
        if feature.has_drafter:
            checks += _draft_checks(tier, answers, references)

    spoiled = answer_each([_with_wrong_tokens(prompt) for prompt in prompts])
    control = f"Largest logprob error with {_WRONG_TOKENS} tokens made wrong on purpose"
    checks.append(at_least(control, _largest_error(spoiled, references), 2 * tolerance))
    return checks, {"Tokens restored from each tier": sum(hits), "Largest logprob gap between two hits in HBM": noise}


def _compute_together(server: Server, replica: str, hits: list[int], generated: int) -> list[list[int]]:
    """Returns new prompts that will hit with these lengths. Their stores overlap each other's steps."""

    def compute(hit: int) -> list[int]:
        start = random_tokens(hit + _TAIL_TOKENS - generated)
        return start + _answer(server, replica, start, max(generated, 1)).tokens[:generated]

    with ThreadPoolExecutor(len(hits)) as pool:
        return list(pool.map(compute, hits))


def _answer(server: Server, replica: str, prompt: list[int], output_tokens: int) -> Answer:
    answer = server.complete(
        prompt,
        headers={"x-kvgrid-replica": replica, "x-kvgrid-restore": "always"},
        max_tokens=output_tokens,
        ignore_eos=True,
        logprobs=0,
        return_token_ids=True,
    )
    choice = answer["choices"][0]
    drafting = (answer.get("metrics") or {}).get("speculative_decoding")
    accepted = drafting["per_step_accepted"] if drafting else []
    return Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"], answer["kvgrid"]["cached"], accepted)


def _overwrite_hbm(server: Server, replica: str, hbm_tokens: int, prompt_tokens: int) -> None:
    """A clear leaves the KV in its blocks, where it could pass for KV that was never copied back."""
    for _ in range(math.ceil(hbm_tokens / prompt_tokens)):
        server.complete(random_tokens(prompt_tokens), {"x-kvgrid-replica": replica, "x-kvgrid-store": "false"})


def _with_wrong_tokens(prompt: list[int]) -> list[int]:
    start = (len(prompt) - _WRONG_TOKENS) // 2
    return prompt[:start] + random_tokens(_WRONG_TOKENS) + prompt[start + _WRONG_TOKENS :]


def _largest_error(answers: list[Answer], references: list[Answer]) -> float:
    """Each pair counts up to its first different token. There, the best logprobs are close if rounding broke a tie."""
    errors = []
    for answer, reference in zip(answers, references, strict=True):
        is_same = [ours == theirs for ours, theirs in zip(answer.tokens, reference.tokens, strict=True)]
        compared = [*is_same, False].index(False) + 1
        errors.append(largest_gap(answer.logprobs[:compared], reference.logprobs[:compared]))
    return max(errors)


def _tier_check(tier: str, answers: list[Answer], hits: list[int]) -> Check:
    others = [answer.cached for answer, hit in zip(answers, hits, strict=True) if answer.cached[tier] != hit]
    if others:
        print(f"These hits should all have come from {tier}: {others}")
    return at_most(f"Prompts whose chunks did not all come from {tier}", len(others), 0)


def _draft_checks(tier: str, answers: list[Answer], references: list[Answer]) -> list[Check]:
    """Wrong KV in a drafter changes no logprob, only its guesses."""
    changed = sum(ours.accepted != theirs.accepted for ours, theirs in zip(answers, references, strict=True))
    accepted = sum(sum(answer.accepted) for answer in answers)
    return [
        at_most(f"Answers with other drafts accepted, from {tier}", changed, 0),
        # A rehearsal's answers are so short that every guess can be wrong.
        at_least(f"Drafted tokens accepted, from {tier}", accepted, 1, needs_gpu=True),
    ]


def _build_without_gpu(feature: Feature, folder: Path, options: Options) -> Outcome:
    flags = engine_flags(feature, folder, on_gpu=True) + options.engine_flags
    command = [sys.executable, "-m", "kvgrid.engine.without_gpu", str(folder), *flags]
    built = subprocess.run(command, stdout=subprocess.PIPE)
    if built.returncode:
        raise SetupError("vLLM cannot build the model for an H100.")
    if bypass := json.loads(built.stdout)["bypass"]:
        raise SetupError(f"The engine bypasses the cache: {bypass}")
    setup = f"{feature.description} The CPU cannot run it. It was only built for a faked H100, where it is cached."
    return Outcome(setup, [], {})
