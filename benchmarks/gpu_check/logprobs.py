"""The `logprobs` stage: answers that continue from restored KV must match a computation from scratch.

On a GPU the last bits depend on the batch, so two runs of one prompt soon choose different tokens. The reference is
therefore not a second answer. It scores the very tokens that the first answer chose, as one uncached prompt.
"""

import math
import secrets
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check import models
from benchmarks.gpu_check.logs import find_logs
from benchmarks.gpu_check.options import Options
from benchmarks.gpu_check.results import Check, Outcome, at_least, at_most
from benchmarks.server import Server, random_tokens, running_arm
from kvgrid.tools.bench.study import Study
from kvgrid_cache.types.errors import SetupError

_BLOCK_TOKENS = 16
_MIN_RESTORED_SHARE = 0.9
_GRAPHS_CAPTURED = "Graph capturing finished"


class Load(NamedTuple):
    """Requests that are all sent at once. Their prompts have between 0.5 and 1.5 times `prompt_tokens`."""

    sessions: int
    prompt_tokens: int
    output_tokens: int
    tolerance: float


class Sample(NamedTuple):
    """A prompt, the tokens sampled after it with their logprobs, and the tiers that the prompt came from."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    cached: dict[str, int]


# Rounding this model to float16 moves a logprob by under 0.01, and one wrong block moves some logprob by about 0.3.
_GPU_LOAD = Load(sessions=32, prompt_tokens=2048, output_tokens=512, tolerance=0.05)
_GPU_BUDGETS = {"hbm_tokens": 32768, "context_tokens": 8192, "dram": "12GiB", "disk": "12GiB"}
_CPU_LOAD = Load(sessions=8, prompt_tokens=192, output_tokens=96, tolerance=0.001)
_CPU_BUDGETS = {"hbm_tokens": 1280, "context_tokens": 1024, "dram": "128MiB", "disk": "128MiB", "chunk_tokens": 32}


def run(options: Options, scratch: Path) -> Outcome:
    if not shutil.which("redis-server"):
        raise SetupError("The remote tier needs a second node, and two nodes need redis-server on PATH.")
    load = _GPU_LOAD if options.on_gpu else _CPU_LOAD
    model = models.sensitive_model(options, scratch / "model")
    keys = {"workload": "unique", "arms": ["pooled"], "cache_dirs": options.cache_dir, **model.study_keys()}
    study = Study.parse(keys | (_GPU_BUDGETS if options.on_gpu else _CPU_BUDGETS))
    # One replica on two nodes: about half of its chunks go to the other node's disk, and come back as `remote`.
    with running_arm(study, "pooled", scratch) as server:
        server.wait_until_caching()
        checks, figures = compare_tiers(server, load)
        if options.on_gpu:
            captured = sum(_GRAPHS_CAPTURED in log.read_text(errors="replace") for log in find_logs(scratch))
            checks.append(at_least("Logs in which the engine reports its CUDA graphs", captured, 1))
    setup = (
        f"{model.description} Async scheduling, one replica, two nodes and {study.hbm_tokens:,} tokens of HBM. "
        f"{load.sessions} sessions at once, of about {load.prompt_tokens:,} tokens in and {load.output_tokens} out."
    )
    return Outcome(setup, checks, figures)


def compare_tiers(server: Server, load: Load) -> tuple[list[Check], dict[str, float]]:
    """Runs the sessions cold, then continues them from DRAM, and then from the disks of all nodes."""
    status = server.status()
    replica = status["replicas"][0]
    chunk_tokens = replica["chunk_tokens"]
    lengths = [load.prompt_tokens // 2 + load.prompt_tokens * index // load.sessions for index in range(load.sessions)]

    def sample_all(prompts: list[list[int]]) -> list[Sample]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: _sample(server, replica["id"], prompt, load.output_tokens), prompts))

    print("Computing the prompts", flush=True)
    cold = sample_all([random_tokens(length) for length in lengths])
    checks = [logprob_check(server, "cold", cold, load.tolerance)]
    compared = len(cold)

    # These hold the first answers too, so that KV which decoding steps wrote is restored as well.
    follow_ups = [sample.prompt + sample.tokens for sample in cold]
    restorable = sum(len(prompt) // chunk_tokens * chunk_tokens for prompt in follow_ups)
    disks = ("disk", "remote") if len(status["shards"]) > 1 else ("disk",)
    for cleared, tiers in ((("hbm",), ("dram",)), (("hbm", "dram"), disks)):
        source = " and ".join(tiers)
        print(f"Restoring them from {source}", flush=True)
        server.clear(*cleared)
        new_prompts = [random_tokens(length) for length in lengths[::4]]  # their stores overlap the others' loads
        samples = sample_all(follow_ups + new_prompts)
        compared += len(samples)
        cached = sum((Counter(sample.cached) for sample in samples), Counter[str]())
        share = sum(cached[tier] for tier in tiers) / restorable
        checks.append(logprob_check(server, f"from {source}", samples, load.tolerance))
        checks.append(at_least(f"Share of the stored tokens that came from {source}", share, _MIN_RESTORED_SHARE))
        checks += [at_least(f"Tokens from {tier}", cached[tier], chunk_tokens) for tier in tiers]

    # No prompt was in HBM when it arrived, so a request looks the cache up late only after a preemption.
    preempted = server.status()["replicas"][0]["late_lookups"] - replica["late_lookups"]
    checks.append(at_least("Preempted requests that resumed through the cache", preempted, 1))
    checks.append(_sensitivity_check(server, cold[0], load.tolerance))
    return checks, {"Logprobs compared": compared * load.output_tokens}


def largest_gap(logprobs: list[float], reference: list[float]) -> float:
    gaps = [abs(ours - theirs) for ours, theirs in zip(logprobs, reference, strict=True)]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


def _sample(server: Server, replica: str, prompt: list[int], output_tokens: int) -> Sample:
    """Samples at temperature 1, since a random model's greedy answer can settle on one token."""
    answer = server.complete(
        prompt,
        headers={"x-kvgrid-replica": replica, "x-kvgrid-restore": "always"},
        max_tokens=output_tokens,
        temperature=1,
        ignore_eos=True,
        logprobs=0,
        return_token_ids=True,
    )
    choice = answer["choices"][0]
    return Sample(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"], answer["kvgrid"]["cached"])


def _score(server: Server, prompt: list[int], tokens: list[int]) -> list[float]:
    """The logprobs of `tokens` after `prompt`, from a request that runs alone and shares no block with any other."""
    answer = server.complete(
        prompt + tokens, headers={"x-kvgrid-store": "false"}, cache_salt=secrets.token_hex(), prompt_logprobs=0
    )
    if any(answer["kvgrid"]["cached"].values()):
        raise SetupError(f"A reference request hit the cache, in spite of its new salt: {answer['kvgrid']}")
    positions = answer["choices"][0]["prompt_logprobs"][len(prompt) :]
    return [position[str(token)]["logprob"] for position, token in zip(positions, tokens, strict=True)]


def logprob_check(server: Server, source: str, samples: list[Sample], tolerance: float) -> Check:
    gaps = [largest_gap(sample.logprobs, _score(server, sample.prompt, sample.tokens)) for sample in samples]
    for sample, gap in zip(samples, gaps, strict=True):
        if gap > tolerance:
            print(f"A logprob is off by {gap:.3g} after {len(sample.prompt)} tokens with the hits {sample.cached}")
    return at_most(f"Largest logprob error, {source}", max(gaps), tolerance)


def _sensitivity_check(server: Server, sample: Sample, tolerance: float) -> Check:
    """Shows that the comparison would catch one wrong block, by scoring an answer after a prompt that has one."""
    prompt = list(sample.prompt)
    middle = len(prompt) // 2
    prompt[middle : middle + _BLOCK_TOKENS] = random_tokens(_BLOCK_TOKENS)
    gap = largest_gap(sample.logprobs, _score(server, prompt, sample.tokens))
    return at_least("Largest logprob error with one block made wrong on purpose", gap, 2 * tolerance)
