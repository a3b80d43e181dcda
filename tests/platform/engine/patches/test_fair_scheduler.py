"""The hooks of `patches/fair_scheduler.py` and `patches/preemption.py`, in place in vLLM's own scheduler."""

from types import SimpleNamespace

import pytest

from kvgrid.messages import Share

LONG = 40_000


def ttft_s(rig, *arguments, **options):
    request = rig.send(*arguments, **options)
    rig.run_until(lambda: request in rig.ttft_s)
    return rig.ttft_s[request]


async def test_a_tenant_that_is_alone_gets_the_steps_of_plain_vllm(start_paced):
    steps = []
    for fair_scheduling in (True, False):
        rig = await start_paced(fair_scheduling, hbm_tokens=12_000, max_num_seqs=4, policy="priority")
        requests = [rig.send("a", 2990, max_tokens=20, priority=number % 3) for number in range(6)]
        rig.run_until(lambda: all(request.is_finished() for request in requests))  # noqa: B023
        assert any(request.num_preemptions for request in requests)
        steps.append(rig.steps)
    assert steps[0] == steps[1]


async def test_a_flood_runs_in_short_steps_while_another_tenant_is_active_and_no_longer(start_paced):
    rig = await start_paced()
    alone_s = ttft_s(rig, "light", 2000)
    rig.flood("flood", 8, 8000)
    rig.run_for(1.5)
    assert 128 < sum(rig.steps[-1].values()) <= 256
    assert ttft_s(rig, "light", 2000) <= 1.5 * alone_s
    rig.now += 61
    rig.run_for(0.5)
    assert sum(rig.steps[-1].values()) == 8192


async def test_a_tenant_that_wants_no_low_latency_goes_first_but_shortens_no_steps(start_paced):
    rig = await start_paced()
    batch = Share("batch", low_latency=False)
    ttft_s(rig, batch, 2000)
    rig.flood("flood", 16, 3000)
    rig.run_for(1.2)
    assert sum(rig.steps[-1].values()) > 8000
    assert ttft_s(rig, batch, 2000) < 0.8  # two steps that had been scheduled, and its own


async def test_a_new_request_passes_another_tenants_prompt_that_has_begun(start_paced):
    rig = await start_paced()
    long_request = rig.send("heavy", LONG, max_tokens=2)
    rig.run_until(lambda: len(rig.steps) == 1)
    request = rig.send("light", 2000)
    rig.run_until(lambda: len(rig.steps) == 2)
    assert rig.steps[1] == {long_request.request_id: 6192, request.request_id: 2000}


async def test_the_streams_of_a_throttled_flood_take_turns(start_paced):
    rig = await start_paced()
    ttft_s(rig, "light", 100)
    streams = [rig.send("flood", 16, max_tokens=100) for _ in range(40)]
    rig.scheduler._costs = rig.scheduler._accounts._costs = rig.scheduler._costs._replace(short_step=4)
    rig.run_for(0.6)
    assert max(len(step) for step in rig.steps[-10:]) < 20
    assert {name for step in rig.steps[-10:] for name in step} == {stream.request_id for stream in streams}


async def test_a_flood_leaves_part_of_the_replicas_loop_free_while_another_tenant_is_active(start_paced):
    rig = await start_paced()
    rig.loop_s_per_token = 0.002
    rig.flood("flood", 16, 16, max_tokens=2000)

    def load():
        before_s = rig.loop_s
        rig.run_for(0.5)
        return (rig.loop_s - before_s) / 0.5

    assert load() > 4
    ttft_s(rig, "light", 100)
    rig.flood("flood", 16, 500)
    rig.run_for(1)
    assert 0.5 < load() < 0.9
    request = rig.send("light", 100, max_tokens=20)
    first_step = len(rig.steps)
    rig.run_until(request.is_finished)
    assert all(request.request_id in step for step in rig.steps[first_step : first_step + 20])


@pytest.mark.parametrize("limit", [{"max_num_seqs": 8}, {"hbm_tokens": 4200}], ids=["sequences", "blocks"])
async def test_long_outputs_that_fill_the_engine_give_way_and_then_go_on(start_paced, limit):
    rig = await start_paced(policy="priority", **limit)
    flood = [rig.send("flood", 500, max_tokens=30, priority=-1000) for _ in range(8)]
    rig.run_until(lambda: flood[-1].num_output_tokens == 2)
    request = rig.send("light", 400, max_tokens=20, priority=1000)
    rig.run_until(lambda: request.num_output_tokens)
    assert sum(each.num_preemptions for each in flood) == 1 and flood[0].num_output_tokens < 10
    rig.run_until(lambda: all(each.is_finished() for each in [*flood, request]))
    assert not request.num_preemptions


async def test_two_tenants_end_up_with_half_of_the_sequences_each_and_then_keep_them(start_paced):
    rig = await start_paced(max_num_seqs=8)
    first = [rig.send("first", 20, max_tokens=500) for _ in range(10)]
    rig.run_for(0.05)
    second = [rig.send("second", 20, max_tokens=500) for _ in range(10)]
    rig.run_for(0.3)
    assert sorted(name.split("-")[0] for name in rig.steps[-1]) == ["first"] * 4 + ["second"] * 4
    assert sum(request.num_preemptions for request in first + second) == 4


async def test_a_higher_priority_takes_every_sequence_and_a_lower_one_takes_none(start_paced):
    rig = await start_paced(max_num_seqs=2)
    for share, running in ((Share("usual"), "usual"), (Share("low", -1), "usual"), (Share("high", 1), "high")):
        rig.flood(share, 3, 20, max_tokens=500)
        rig.run_for(0.05)
        assert [name.split("-")[0] for name in rig.steps[-1]] == [running] * 2


async def test_a_clients_priority_orders_only_its_own_tenants_requests(start_paced):
    rig = await start_paced(policy="priority")
    ttft_s(rig, "heavy", 8192)
    late, urgent = (rig.send("heavy", 8192, priority=priority) for priority in (0, -1000))
    light = rig.send("light", 8192, priority=1000)
    rig.run_until(late.is_finished)
    assert rig.ttft_s[light] < rig.ttft_s[urgent] < rig.ttft_s[late]


async def test_the_operators_limit_on_chunks_holds_between_tenants(start_paced):
    rig = await start_paced(long_prefill_token_threshold=1000)
    requests = [rig.send(tenant, 3000) for tenant in ("a", "b")]
    rig.run_until(lambda: all(request.is_finished() for request in requests))
    assert max(tokens for step in rig.steps for tokens in step.values()) == 1000


async def test_the_scheduler_gives_a_request_its_clients_session_back(start_paced):
    from kvgrid.engine.patches.fair_scheduler import session_with_share

    rig = await start_paced()
    request = rig.request([5] * 20, None)
    request.session_id = session_with_share(Share("a"), "the client's")
    rig.scheduler.add_request(request)
    assert request.session_id == "the client's"


async def test_an_engine_gets_the_fair_scheduler_unless_its_operator_has_chosen_another(engine_config):
    from kvgrid.config.settings import ModelSettings
    from kvgrid.engine.patches.fair_scheduler import is_fair, scheduler_class

    config = await engine_config()
    assert is_fair(config)
    config.scheduler_config.scheduler_cls = "own.Scheduler"
    assert scheduler_class(config, ModelSettings(model="m")) == "own.Scheduler"


async def test_a_request_that_has_to_wait_for_another_tenants_blocks_does_not_stop_that_tenant(start_paced):
    rig = await start_paced(hbm_tokens=LONG + 100)
    long_request = rig.send("heavy", LONG)
    rig.run_until(lambda: len(rig.steps) == 4)
    request = rig.send("light", 9000)
    rig.run_until(lambda: request.is_finished() or len(rig.steps) > 20)
    assert request.is_finished()
    assert long_request.is_finished() and not long_request.num_preemptions


async def test_growing_outputs_preempt_the_tenant_that_holds_most_whatever_its_clients_ask_for(start_paced):
    rig = await start_paced(hbm_tokens=1100, policy="priority")
    flood = [rig.send("flood", 200, max_tokens=70, priority=-1000) for _ in range(4)]
    rig.run_until(lambda: flood[-1].num_output_tokens)
    request = rig.send("light", 100, max_tokens=70, priority=1000)
    rig.run_until(request.is_finished)
    assert flood[-1].num_preemptions and not request.num_preemptions


async def test_nobody_is_preempted_for_a_request_whose_adapter_has_no_place(start_paced):
    from vllm.lora.request import LoRARequest

    rig = await start_paced(max_num_seqs=4)
    rig.scheduler.lora_config = SimpleNamespace(max_loras=1)
    rig.send("holder", 20, max_tokens=500).lora_request = LoRARequest("first", 1, "/first")
    base = [rig.send("base", 20, max_tokens=500) for _ in range(3)]
    rig.run_for(0.02)
    rig.send("other", 20).lora_request = LoRARequest("second", 2, "/second")
    rig.run_for(0.05)
    assert not any(request.num_preemptions for request in base)


async def test_a_tenant_yields_for_only_a_second_to_a_request_that_does_not_begin(start_paced, monkeypatch):
    rig = await start_paced(max_num_seqs=4)
    flood = [rig.send("flood", 20, max_tokens=10) for _ in range(8)]
    rig.run_for(0.02)
    deferred = rig.send("light", 20)
    look_up = rig.connector.get_num_new_matched_tokens
    monkeypatch.setattr(
        rig.connector,
        "get_num_new_matched_tokens",
        lambda request, tokens: (None, False) if request is deferred else look_up(request, tokens),
    )
    rig.run_for(0.02)
    rig.run_until(lambda: not rig.scheduler.running)
    assert any(request.num_preemptions and not request.is_finished() for request in flood)
    rig.now += 1
    rig.run_for(0.02)
    assert rig.scheduler.running
