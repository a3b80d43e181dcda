"""One `vllm serve` on the portable CPU platform, checked against Transformers."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import pytest

from kvgrid.tools.up.processes import free_port
from tests.models import make_tiny_llama

pytestmark = pytest.mark.e2e

MAX_MODEL_LEN = 1024
PREFILL_CHUNK = 400
END_OF_TURN = 2
TOLERANCE = 1e-3
QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
PLACES = [{"city": "Oslo", "metric": True}, {"city": "Lima", "metric": False}]
# Whole objects, because random weights would pad the gaps between properties with whitespace for ever.
SCHEMA = {"type": "object", "enum": PLACES}

# Maps tokens to the logits that follow each of them, as [token, vocabulary].
Reference = Callable[[list[int]], np.ndarray]


class Server:
    def __init__(self, client: httpx.Client, process: subprocess.Popen[bytes], log: Path) -> None:
        self.client = client
        self.process = process
        self.log = log

    def wait_until_healthy(self) -> None:
        while self.process.poll() is None:
            with suppress(httpx.TransportError):
                if self.client.get("/health").is_success:
                    return
            time.sleep(0.2)
        pytest.fail(f"vLLM exited:\n{self.log.read_text()[-8000:]}")

    def post(self, path: str, **body: Any) -> Any:
        response = self.client.post(path, json={"model": "tiny", **body})
        assert response.is_success, f"{response.text}\n{self.log.read_text()[-8000:]}"
        return response.json()

    def choices(self, prompt: list[int] | list[list[int]], **options: Any) -> Any:
        defaults = {"temperature": 0, "max_tokens": 12, "return_token_ids": True}
        return self.post("/v1/completions", prompt=prompt, **defaults | options)["choices"]

    def complete(self, prompt: list[int], **options: Any) -> Any:
        return self.choices(prompt, **options)[0]

    def tokens(self, prompt: list[int], **options: Any) -> list[int]:
        return self.complete(prompt, **options)["token_ids"]

    def first_tokens(self, prompt: list[int], **options: Any) -> Counter[int]:
        choices = self.choices(prompt, max_tokens=1, seed=0, **options)
        return Counter(choice["token_ids"][0] for choice in choices)

    def chat(self, **options: Any) -> Any:
        defaults = {"messages": QUESTION, "seed": 0, "max_tokens": 200}
        return self.post("/v1/chat/completions", **defaults | options)["choices"][0]["message"]

    def metric(self, name: str) -> str:
        return next(line for line in self.client.get("/metrics").text.splitlines() if line.startswith(name + "{"))

    def count(self, name: str) -> float:
        return float(self.metric(name).split()[-1])


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    # The weights stay float32. The label shows whether `--dtype auto` would follow it.
    return make_tiny_llama(tmp_path_factory.mktemp("model"), dtype="bfloat16")


@pytest.fixture(scope="module")
def starting_server(model: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    port = free_port()
    scratch = tmp_path_factory.mktemp("server")
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), "--served-model-name=tiny"),
        *("--host=127.0.0.1", f"--port={port}", "--enable-auto-tool-choice", "--tool-call-parser=hermes"),
        *(f"--max-model-len={MAX_MODEL_LEN}", f"--max-num-batched-tokens={PREFILL_CHUNK}"),
        "--num-gpu-blocks-override=66",  # Barely one full sequence, so that a few shorter ones force preemption.
    ]
    environment = os.environ | {
        "KVGRID_PORTABLE_CPU": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",  # As Ray can leave it, which makes vLLM expect Triton to work.
        # Any use of torch.compile fails, rather than find a compiler or its earlier output.
        "CXX": str(scratch / "no-compiler"),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
    }
    log = scratch / "log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
            yield Server(client, process, log)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def reference(model: Path) -> Reference:
    import torch
    from transformers import LlamaForCausalLM

    llama = LlamaForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    return lambda tokens: llama(torch.tensor([tokens])).logits[0].numpy()


@pytest.fixture(scope="module")
def server(starting_server: Server, reference: Reference) -> Server:
    """Asks for the reference so that Transformers loads while vLLM starts."""
    starting_server.wait_until_healthy()
    return starting_server


def random_prompt(length: int, seed: int = 0) -> list[int]:
    return np.random.default_rng([length, seed]).integers(100, 49_000, length).tolist()


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def logprobs_of(reference: Reference, prompt: list[int], following: list[int]) -> list[float]:
    logprobs = log_softmax(reference(prompt + following)[len(prompt) - 1 : -1])
    return logprobs[range(len(following)), following].tolist()


def assert_matches_reference(choice: Any, reference: Reference, prompt: list[int]) -> None:
    expected = logprobs_of(reference, prompt, choice["token_ids"])
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=TOLERANCE)


def test_plugin_activates_only_on_request_and_imports_nothing_heavy() -> None:
    script = (
        "import sys; from kvgrid.engine.portable_cpu import detect_platform;"
        "print(detect_platform() is not None, bool({'torch', 'vllm', 'ray'} & set(sys.modules)))"
    )
    for value, expected in {"1": "True False", "0": "False False", "": "False False"}.items():
        environment = os.environ | {"KVGRID_PORTABLE_CPU": value}
        assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == expected


def test_a_bfloat16_checkpoint_runs_in_float32_with_blocks_of_16(server: Server) -> None:
    assert "dtype=torch.float32" in server.log.read_text()
    assert ',block_size="16"' in server.metric("vllm:cache_config_info").replace("{", ",")


@pytest.mark.parametrize("length", [1, 16, 37, 2 * PREFILL_CHUNK + 1])
def test_logprobs_match_transformers(server: Server, reference: Reference, length: int) -> None:
    prompt = random_prompt(length)
    assert_matches_reference(server.complete(prompt, logprobs=0, max_tokens=20), reference, prompt)


def test_top_logprobs_are_the_likeliest_tokens(server: Server, reference: Reference) -> None:
    prompt = random_prompt(20)
    choice = server.complete(prompt, logprobs=5, max_tokens=1, return_tokens_as_token_ids=True)
    logprobs = log_softmax(reference(prompt)[-1])
    expected = {f"token_id:{token}": logprobs[token] for token in np.argsort(-logprobs)[:5]}
    assert choice["logprobs"]["top_logprobs"][0] == pytest.approx(expected, abs=TOLERANCE)


def test_echo_scores_a_prompt_across_prefill_chunks(server: Server, reference: Reference) -> None:
    prompt = random_prompt(2 * PREFILL_CHUNK + 50)
    scores = server.complete(prompt, echo=True, logprobs=0, max_tokens=1)["logprobs"]["token_logprobs"]
    assert scores[1 : len(prompt)] == pytest.approx(logprobs_of(reference, prompt[:1], prompt[1:]), abs=TOLERANCE)


def test_a_sequence_can_run_to_the_length_limit(server: Server, reference: Reference) -> None:
    prompt = random_prompt(MAX_MODEL_LEN - 3)
    choice = server.complete(prompt, logprobs=0, prompt_logprobs=0, max_tokens=3)
    assert len(choice["prompt_logprobs"]) + len(choice["token_ids"]) == MAX_MODEL_LEN
    assert_matches_reference(choice, reference, prompt)


def test_a_cached_prefix_gives_the_same_logprobs(server: Server, reference: Reference) -> None:
    prefix = random_prompt(160)
    server.complete(prefix)
    hits = server.count("vllm:prefix_cache_hits_total")
    prompt = prefix + random_prompt(30)
    assert_matches_reference(server.complete(prompt, logprobs=0), reference, prompt)
    assert server.count("vllm:prefix_cache_hits_total") - hits == len(prefix)


def test_preempted_requests_resume_with_the_same_tokens(server: Server, reference: Reference) -> None:
    options = {"logprobs": 0, "max_tokens": 32, "ignore_eos": True, "temperature": 1, "seed": 7}
    prompts = [random_prompt(245, seed) for seed in range(4)]  # 16 blocks each at first, and 18 by the end.
    preemptions = server.count("vllm:num_preemptions_total")
    choices = server.choices(prompts, **options)
    assert server.count("vllm:num_preemptions_total") > preemptions
    for prompt, choice in zip(prompts, choices, strict=True):
        assert_matches_reference(choice, reference, prompt)
        assert choice["token_ids"] == server.tokens(prompt, **options)


def test_a_seed_repeats_its_tokens_and_other_seeds_differ(server: Server) -> None:
    first, again, other = (server.tokens(random_prompt(8), temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_n_choices_are_drawn_apart(server: Server) -> None:
    choices = server.choices(random_prompt(8), temperature=1, n=4)
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 4


def test_tokens_are_drawn_in_proportion_at_the_temperature(server: Server, reference: Reference) -> None:
    prompt = random_prompt(8)
    temperature = 0.5
    draws = 400
    logits = reference(prompt)[-1]
    likely = int(logits.argmax())
    unlikely = int(np.abs(logits - (logits[likely] - 0.7)).argmin())
    share = 1 / (1 + math.exp((logits[unlikely] - logits[likely]) / temperature))
    counts = server.first_tokens(prompt, temperature=temperature, allowed_token_ids=[likely, unlikely], n=draws)
    assert set(counts) == {likely, unlikely}
    assert counts[likely] / draws == pytest.approx(share, abs=0.06)


@pytest.mark.parametrize("option", ["top_k", "top_p", "min_p"])
def test_a_filter_keeps_exactly_the_tokens_it_should(server: Server, reference: Reference, option: str) -> None:
    prompt = random_prompt(8)
    odds = np.exp(log_softmax(reference(prompt)[-1]))
    ranked = np.argsort(-odds)[:4]
    first, second, third, fourth = odds[ranked].tolist()
    keep_three = {"top_k": 3, "top_p": first + second + third / 2, "min_p": (third + fourth) / 2 / first}
    assert set(server.first_tokens(prompt, temperature=1, n=60, **{option: keep_three[option]})) == set(ranked[:3])


@pytest.mark.parametrize(
    ("option", "value", "penalize"),
    [
        ("presence_penalty", 2, lambda logit, count: logit - 2),
        ("frequency_penalty", 1, lambda logit, count: logit - count),
        ("repetition_penalty", 2, lambda logit, count: logit / 2 if logit > 0 else logit * 2),
    ],
)
def test_a_penalty_lowers_tokens_already_generated(
    server: Server, reference: Reference, option: str, value: float, penalize: Callable[[float, int], float]
) -> None:
    prompt = random_prompt(8)
    allowed = [50, 51, 52, 53, 54]  # So few that they have to repeat.
    tokens = server.tokens(prompt, allowed_token_ids=allowed, **{option: value})
    assert tokens != server.tokens(prompt, allowed_token_ids=allowed)
    for step, logits in enumerate(reference(prompt + tokens)[len(prompt) - 1 : -1]):
        for token, count in Counter(tokens[:step]).items():
            logits[token] = penalize(logits[token], count)
        assert tokens[step] == allowed[logits[allowed].argmax()]


def test_logit_bias_forces_and_bans_tokens(server: Server) -> None:
    prompt = random_prompt(8)
    favourite = server.tokens(prompt)[0]
    assert server.tokens(prompt, logit_bias={1234: 100}, max_tokens=3) == [1234] * 3
    assert favourite not in server.tokens(prompt, logit_bias={favourite: -100})


def test_min_tokens_holds_back_the_end_of_turn(server: Server) -> None:
    prompt = random_prompt(8)
    eager_to_end = {END_OF_TURN: 100}
    assert server.tokens(prompt, logit_bias=eager_to_end) == [END_OF_TURN]
    assert server.tokens(prompt, logit_bias=eager_to_end, min_tokens=5).index(END_OF_TURN) == 5


def test_bad_words_are_never_generated(server: Server) -> None:
    (cat,) = server.post("/tokenize", prompt=" cat")["tokens"]
    options = {"logit_bias": {cat: 100}, "max_tokens": 4}
    assert server.chat(**options)["content"] == " cat" * 4
    assert " cat" not in server.chat(**options, bad_words=["cat"])["content"]


def test_a_stop_string_cuts_the_text(server: Server) -> None:
    prompt = random_prompt(8)
    text = server.complete(prompt)["text"]
    stop = text[len(text) // 2 :][:4]
    choice = server.complete(prompt, stop=[stop])
    assert (choice["text"], choice["finish_reason"]) == (text.partition(stop)[0], "stop")


def test_a_json_schema_shapes_the_reply(server: Server) -> None:
    reply = server.chat(response_format={"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}})
    assert json.loads(reply["content"]) in PLACES


def test_a_finished_grammar_ends_the_reply_despite_min_tokens(server: Server) -> None:
    assert server.chat(structured_outputs={"choice": ["yes", "no"]}, min_tokens=20)["content"] in ("yes", "no")


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_tool_choice_forces_a_valid_call(server: Server, tool_choice: Any) -> None:
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}]
    # One call only, because random weights may go on calling until the answer is cut off.
    reply = server.chat(tools=tools, tool_choice=tool_choice, parallel_tool_calls=False, logit_bias={END_OF_TURN: 100})
    call = reply["tool_calls"][0]["function"]
    assert call["name"] == "weather"
    assert json.loads(call["arguments"]) in PLACES


def test_an_anthropic_message_can_force_a_tool(server: Server) -> None:
    tools = [{"name": "weather", "input_schema": SCHEMA, "strict": True}]
    options = {"max_tokens": 200, "temperature": 0.7, "top_k": 40, "top_p": 0.9}
    choice = {"type": "tool", "name": "weather"}
    reply = server.post("/v1/messages", messages=QUESTION, tools=tools, tool_choice=choice, **options)
    assert next(block["input"] for block in reply["content"] if block["type"] == "tool_use") in PLACES


def test_the_tiny_chat_template_renders_persona_tools_calls_and_results(server: Server) -> None:
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    tokens = server.post(
        "/tokenize",
        messages=[
            *QUESTION,
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "Sleet"},
        ],
        tools=[{"type": "function", "function": {"name": "weather", "description": "Looks outside"}}],
        chat_template_kwargs={"persona": "a pirate"},
    )["tokens"]
    text = server.post("/detokenize", tokens=tokens)["prompt"]
    assert text.startswith("<|im_start|>system\nAnswer as a pirate.<|im_end|>\n<|im_start|>system\nTools on offer:\n")
    assert "Looks outside" in text
    assert text.endswith(
        '<|im_start|>assistant\n<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call><|im_end|>\n'
        "<|im_start|>tool\nSleet<|im_end|>\n<|im_start|>assistant\n"
    )
