"""The hooks into vLLM's scheduler, in place in a real one."""

from tests.platform.engine.patches.source import calls_in

PROMPT = list(range(100, 140))


async def test_a_utility_call_reaches_the_connector(start_scheduler):
    rig = await start_scheduler()
    rig.add(PROMPT, await rig.stage(PROMPT))
    assert (await rig.control.status())["open_requests"] == 1


async def test_a_block_that_vllm_reuses_is_reported_as_evicted(start_scheduler):
    rig = await start_scheduler(hbm_blocks=4)
    await rig.run(PROMPT, await rig.stage(PROMPT))
    await rig.run([5] * 40, None)
    assert (await rig.control.poll()).changes == [[rig.keys(PROMPT)[0], False]]


async def test_a_requests_blocks_are_those_that_vllm_allocated(start_scheduler):
    from kvgrid.engine.patches.scheduler import block_ids

    rig = await start_scheduler(window_tokens=48)
    request = rig.add(PROMPT, await rig.stage(PROMPT), max_tokens=2)
    await rig.step()
    context = rig.connector.scheduler._req_status[request.request_id].req_context
    allocated = rig.scheduler.kv_cache_manager.get_block_ids(request.request_id)
    assert [block_ids(context, group) for group in range(2)] == list(allocated)


async def test_vllm_looks_for_stores_only_at_a_requests_start_its_chunk_ends_and_its_end(start_scheduler, monkeypatch):
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.store_triggers import on_compute

    select = on_compute.select_store_candidates
    lengths = []

    def note_and_select(config, step, state, next_chunks):
        lengths.append(state.req.num_tokens)
        return select(config, step, state, next_chunks)

    monkeypatch.setattr(on_compute, "select_store_candidates", note_and_select)
    rig = await start_scheduler()
    prompt = [5] * 60
    await rig.run(prompt, await rig.stage(prompt), max_tokens=8)
    assert lengths == [60, 64, 68]


async def test_vllm_offers_windows_where_the_connector_says_that_hits_end(start_scheduler):
    from kvgrid.engine.patches.scheduler import store_windows_at_chunk_ends

    rig = await start_scheduler(window_tokens=16)
    store_windows_at_chunk_ends(rig.connector.scheduler, chunk_tokens=64)
    prompt = [5] * 100
    await rig.run(prompt, await rig.stage(prompt))
    held = (await rig.stage(prompt, first=3)).staged.tiers
    assert [tier is not None for tier in held[1::2]] == [False, True, False]


async def test_the_connector_sees_a_steps_reports_before_vllm_does_and_its_outputs_after(start_scheduler):
    rig = await start_scheduler()
    await rig.run(PROMPT, await rig.stage(PROMPT))
    await rig.clear_hbm()
    request = rig.add(PROMPT, await rig.stage(PROMPT))
    await rig.finish(request)
    assert rig.prompts[request.request_id].outcome.loaded_after_s > 0


async def test_a_load_that_ended_early_is_counted_as_far_as_it_got(start_scheduler):
    from kvgrid.engine.patches.scheduler import count_as_loaded

    rig = await start_scheduler()
    request = rig.request(PROMPT, None)
    request.prefill_stats.set(40, num_local_cached_tokens=8, num_external_cached_tokens=24)
    count_as_loaded(request, end_token=16)
    stats = request.take_prefill_stats()
    assert (stats.num_local_cached_tokens, stats.num_external_cached_tokens, stats.num_computed_tokens) == (8, 8, 24)


def test_vllm_hands_the_connector_its_workers_formats_before_it_makes_the_block_hasher(portable_cpu):
    from vllm.v1.engine.core import EngineCore

    calls = calls_in(EngineCore.__init__)
    assert calls.index("self._set_kv_connector_handshake_metadata") < calls.index("get_request_block_hasher")
