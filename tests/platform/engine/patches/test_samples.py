from collections import Counter
from types import SimpleNamespace

from kvgrid.engine.admission import current_admission
from kvgrid.engine.patches.samples import watch_samples
from kvgrid.engine.token_counts import TokenCounts
from kvgrid.relay.channel import Usage
from kvgrid.replica.usage_meter import UsageMeter, current_meter, note_sample


async def test_a_meter_reads_what_vllm_made_for_finished_aborted_and_pooled_requests(portable_cpu):
    import torch
    from vllm import PoolingParams, SamplingParams
    from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
    from vllm.v1.engine.output_processor import OutputProcessor
    from vllm.v1.metrics.stats import PrefillStats

    processor = OutputProcessor(None, collect_stats=False)
    watch_samples(processor, note_sample)
    admitted = []
    admission = SimpleNamespace(token_counts=admitted.copy, report=lambda: {"cached": {"hbm": 0}, "missed": {}})
    meter = UsageMeter(admission, SimpleNamespace(cost=None))
    current_meter.set(meter)

    def add(name, pooled=False):
        request = EngineCoreRequest(
            request_id=name,
            external_req_id=name,
            prompt_token_ids=[5] * 40,
            sampling_params=None if pooled else SamplingParams(),
            pooling_params=PoolingParams() if pooled else None,
            arrival_time=0,
            **dict.fromkeys(["mm_features", "lora_request", "cache_salt", "data_parallel_rank"]),
        )
        processor.add_request(request, None)

    add("front of a split")
    assert meter.usage() is None
    current_admission.set(admission)
    add("finished")
    add("aborted")
    add("pooled", pooled=True)
    assert meter.usage() == Usage()

    admitted.append(TokenCounts(Counter(disk=30), Counter(new=10)))
    stats = PrefillStats()
    stats.set(num_prompt_tokens=40, num_local_cached_tokens=16, num_external_cached_tokens=0)
    outputs = [
        EngineCoreOutput("front of a split", [7], finish_reason=FinishReason.LENGTH),
        EngineCoreOutput("finished", [7, 8], finish_reason=FinishReason.LENGTH),
        EngineCoreOutput("aborted", [7, 8, 9]),
        EngineCoreOutput(
            "pooled", [], pooling_output=torch.ones(2), finish_reason=FinishReason.STOP, prefill_stats=stats
        ),
    ]
    processor.process_outputs(outputs)
    processor.abort_requests(["aborted"], internal=True)
    processor.process_outputs([EngineCoreOutput("aborted", [10])])
    assert meter.usage() == Usage({"disk": 30, "hbm": 16}, {"new": 10, "bypassed": 24}, output_tokens=5)
    assert meter.report() == {"cached": {"hbm": 16}, "missed": {"bypassed": 24}}
