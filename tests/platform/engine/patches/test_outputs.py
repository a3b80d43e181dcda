import inspect


def test_the_watcher_sees_each_first_token_before_vllm_counts_its_hits(portable_cpu):
    from vllm import SamplingParams
    from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
    from vllm.v1.engine.output_processor import OutputProcessor
    from vllm.v1.metrics.stats import PrefillStats

    from kvgrid.engine.patches.outputs import watch_outputs
    from kvgrid.engine.prefill_meter import PrefillMeter
    from kvgrid.engine.prefill_watcher import PrefillWatcher, current_prompt
    from kvgrid.engine.prompts import AdmittedPrompt, Hits

    meter = PrefillMeter(hidden_size=64)
    watcher = PrefillWatcher([meter])
    processor = OutputProcessor(None, collect_stats=False)
    watch_outputs(processor, watcher.on_request, watcher.on_outputs)
    prompt = AdmittedPrompt(tokens=600, front=range(100, 300))
    required = dict.fromkeys(["mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank"])
    request = EngineCoreRequest(
        request_id="r",
        external_req_id="r",
        prompt_token_ids=[5] * 600,
        sampling_params=SamplingParams(),
        arrival_time=0,
        **required,
    )
    scope = current_prompt.set(prompt)
    processor.add_request(request, None)
    current_prompt.reset(scope)

    stats = PrefillStats()
    stats.set(num_prompt_tokens=600, num_local_cached_tokens=250, num_external_cached_tokens=150)
    output = EngineCoreOutput("r", [7], finish_reason=FinishReason.LENGTH, prefill_stats=stats)
    (answer,) = processor.process_outputs([output]).request_outputs
    assert (prompt.request_ids, prompt.hits) == (["r"], Hits(hbm=250, loaded=150))
    assert (stats.num_local_cached_tokens, stats.num_external_cached_tokens) == (100, 100)
    assert answer.num_cached_tokens == 200  # the front of a split is no hit
    assert meter.cost is not None


def test_vllms_engine_client_looks_both_methods_up_at_each_call(portable_cpu):
    from vllm.v1.engine.async_llm import AsyncLLM

    source = inspect.getsource(AsyncLLM)
    assert "output_processor.add_request(" in source
    assert "output_processor.process_outputs(" in source
