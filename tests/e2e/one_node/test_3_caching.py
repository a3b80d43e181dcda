from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.harness import assert_same, tiers, tokens

pytestmark = pytest.mark.e2e


@pytest.mark.parametrize("length", [767, 768, 769])
def test_every_tier_returns_the_logprobs_of_a_cold_run(grid, plain, length):
    prompt = tokens(length)
    reference, whole_chunks = plain.uncached(prompt), length // 256 * 256
    assert grid.complete(prompt, max_tokens=1)["kvgrid"]["cached"] == tiers()
    grid.flush()
    for cleared, cached in [
        ((), tiers(hbm=(length - 1) // 16 * 16)),
        (("hbm",), tiers(dram=whole_chunks)),
        (("hbm", "dram"), tiers(disk=whole_chunks)),
        (("hbm", "dram", "disk"), tiers()),
    ]:
        if cleared:
            grid.clear(*cleared)
        # A one-token answer adds no chunk; a longer one would, at 767.
        answer = grid.complete(prompt, max_tokens=1)
        assert answer["kvgrid"]["cached"] == cached
        assert answer["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(
            reference["choices"][0]["logprobs"]["token_logprobs"][:1], abs=1e-3
        )


def test_one_prompt_is_counted_across_three_tiers_and_can_resume_mid_chunk(grid, plain):
    prompt, replica = tokens(1600), grid.replicas()[0]
    grid.complete(prompt, replica)
    grid.clear("hbm", "dram")
    grid.complete(prompt[:1030], replica)
    grid.clear("hbm")
    grid.complete(prompt[:100], replica)
    answer = grid.complete(prompt, replica)
    assert answer["kvgrid"]["cached"] == tiers(hbm=96, dram=1024 - 96, disk=512)
    assert_same(answer, plain.uncached(prompt))


def test_a_prefix_computed_by_one_replica_hits_on_the_other(grid, plain):
    prompt, (first, second) = tokens(1300), grid.replicas()
    grid.complete(prompt, first)
    grid.flush()
    answer = grid.complete(prompt, second)
    assert (answer["kvgrid"]["replica"], answer["kvgrid"]["cached"]) == (second, tiers(dram=1280))
    assert_same(answer, plain.uncached(prompt))


def test_follow_up_turns_return_to_the_replica_that_holds_them(grid):
    chats = [tokens(length) for length in (100, 600, 100, 600)]
    homes = [grid.complete(chat)["kvgrid"]["replica"] for chat in chats]
    for chat, home in [*zip(chats, homes, strict=True)] * 3:
        known = len(chat)
        chat += tokens(70)
        answer = grid.complete(chat)["kvgrid"]
        assert (answer["replica"], answer["cached"]) == (home, tiers(hbm=known // 16 * 16))


def test_a_chat_whose_earlier_turns_the_gateway_remembers_has_the_tokens_and_keys_of_the_engine(grid, plain):
    assert grid.status()["reuses_tokens"] == {"tiny": True}
    messages, known = [], 0
    for turn in range(4):
        messages += [
            {"role": role, "content": f" {role} says {turn}: {tokens(70)}\n"} for role in ("assistant", "user")
        ]
        body = {"messages": messages, "max_tokens": 1, "temperature": 0, "logprobs": True, "return_token_ids": True}
        answer, reference = (server.post("/v1/chat/completions", body) for server in (grid, plain))
        assert answer["prompt_token_ids"] == reference["prompt_token_ids"]
        ours, theirs = (each["choices"][0]["logprobs"]["content"][0]["logprob"] for each in (answer, reference))
        assert ours == pytest.approx(theirs, abs=1e-3)
        assert answer["kvgrid"]["cached"] == tiers(disk=known // 256 * 256)
        known = len(answer["prompt_token_ids"])
        grid.clear("hbm", "dram")
    assert known > 3 * 1024  # several runs of hashes were reused


def test_cold_prompts_reach_both_replicas(grid):
    with ThreadPoolExecutor(8) as pool:
        served = Counter(
            answer["kvgrid"]["replica"] for answer in pool.map(grid.complete, [tokens(500) for _ in range(16)])
        )
    assert len(served) == 2


def test_generated_tokens_are_cached(grid, plain):
    prompt = tokens(240)
    generated = grid.complete(prompt, max_tokens=40, ignore_eos=True, return_token_ids=True)["choices"][0]["token_ids"]
    grid.clear("hbm", "dram")
    answer = grid.complete(prompt + generated)
    assert answer["kvgrid"]["cached"] == tiers(disk=256)
    assert_same(answer, plain.uncached(prompt + generated))


def test_a_salt_keeps_prefixes_apart(grid):
    prompt = tokens(600)
    grid.complete(prompt, cache_salt="one")
    grid.clear("hbm", "dram")
    hits = [
        grid.complete(prompt, **salt)["kvgrid"]["cached"] for salt in ({"cache_salt": "two"}, {}, {"cache_salt": "one"})
    ]
    assert hits == [tiers(), tiers(), tiers(disk=512)]


def test_counts_cover_all_prompts_of_a_request_and_each_once(grid, plain):
    prompts = [tokens(600), tokens(600), tokens(300)]
    grid.complete(prompts[1:])
    grid.clear("hbm", "dram")
    answer = grid.complete(prompts)
    assert answer["kvgrid"]["cached"] == tiers(disk=512 + 256)
    assert_same(answer, plain.uncached(prompts))
    grid.clear("hbm")
    sampled = {"n": 3, "temperature": 1, "seed": 1}
    answer = grid.complete(prompts[1], **sampled)
    assert answer["kvgrid"]["cached"] == tiers(dram=512)
    assert_same(answer, plain.uncached(prompts[1], **sampled))


def test_a_request_for_prompt_logprobs_is_computed_in_full(grid):
    prompt = tokens(300)
    grid.complete(prompt)
    grid.flush()
    answer = grid.complete(prompt, prompt_logprobs=0)
    assert (answer["kvgrid"]["cached"], len(answer["choices"][0]["prompt_logprobs"])) == (tiers(), 300)


def test_an_unproved_feature_bypasses_the_cache_and_says_so(grid):
    answer = grid.complete(tokens(300), use_beam_search=True, n=2, max_tokens=2)
    assert "beam search" in answer["kvgrid"]["bypass"]


def test_preempted_requests_are_restored_and_what_they_stored_is_right(grid, plain):
    prompts, (first, second) = [tokens(900, seed) for seed in range(5)], grid.replicas()
    long_answer = {"max_tokens": 190, "ignore_eos": True, "return_token_ids": True}
    before = grid.status()["replicas"][0]["late_lookups"]
    answer = grid.complete(prompts, first, **long_answer)
    assert grid.status()["replicas"][0]["late_lookups"] > before
    assert_same(answer, plain.uncached(prompts, **long_answer))
    grid.flush()
    for prompt, choice in zip(prompts, answer["choices"], strict=True):
        replay = grid.complete(prompt + choice["token_ids"], second)
        assert replay["kvgrid"]["cached"] == tiers(dram=1024)
        assert_same(replay, plain.uncached(prompt + choice["token_ids"]))
