"""Models with windows, states and drafts, under requests that branch, run together and reuse blocks."""

import msgspec
import pytest

from tests.large_models.configs import MODELS, VARIANTS
from tests.large_models.outcomes import Outcome

pytestmark = [pytest.mark.e2e, pytest.mark.long]

DEPTHS = 6
# The engine has blocks for one request of this length, and computes a prompt in steps that end within chunks.
TIGHT = ("--max-model-len", "2048", "--max-num-batched-tokens", "700", "--max-num-seqs", "4")
TIGHT_FOR_STATES = ("--max-model-len", "4608", "--max-num-batched-tokens", "1500", "--max-num-seqs", "4")


def llama_4(attention_chunk):
    return MODELS["llama-4"].cut(4, *TIGHT, attention_chunk_size=attention_chunk)


CASES = {
    "llama-4, attention restarts every second chunk": llama_4(512),
    "llama-4, attention restarts within chunks": llama_4(640),
    "llama-4, attention restarts twice a chunk": llama_4(128),
    "gpt-oss": MODELS["gpt-oss"].cut(4, *TIGHT),
    "gpt-oss in stages": VARIANTS["gpt-oss-stages"].cut(6, *TIGHT),
    "gemma-4": MODELS["gemma-4"].cut(6, *TIGHT),
    "deepseek-v4": VARIANTS["deepseek-v4-one-gpu"].cut(5, *TIGHT),
    "deepseek-v3.2 with MTP": VARIANTS["deepseek-v3.2-mtp"].cut(2, *TIGHT),
    "deepseek-v4 with MTP": VARIANTS["deepseek-v4-mtp"].cut(5, *TIGHT),
    "deepseek-v3 with MTP in stages": VARIANTS["deepseek-v3-mtp-stages"].cut(3, *TIGHT, "-tp", "1"),
    "llama with EAGLE-3": VARIANTS["llama-8b-eagle3"].cut(8, *TIGHT, num_key_value_heads=2),
    "llama with n-grams": VARIANTS["llama-8b-ngram"].cut(2, *TIGHT),
    "qwen3.5": MODELS["qwen3.5"].cut(4, *TIGHT_FOR_STATES),
}


@pytest.mark.parametrize("name", CASES)
def test_every_hit_finds_the_right_pages(run_scenario, name):
    result, _ = run_scenario(CASES[name], "conversations", depths=DEPTHS)
    outcomes = msgspec.convert(result["outcomes"], list[Outcome])
    assert [outcome for outcome in outcomes if outcome.wrong] == []
    assert sum(outcome.loads for outcome in outcomes) >= 5
    assert (result["rejected_tokens"] > 0) == ("--speculative-config" in CASES[name].flags)
