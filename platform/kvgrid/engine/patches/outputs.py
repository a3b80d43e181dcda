"""Shows the replica what passes through vLLM's output processor."""

from collections.abc import Callable

from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor


def watch_outputs(
    processor: OutputProcessor,
    on_request: Callable[[str], None],
    on_outputs: Callable[[list[EngineCoreOutput]], None],
) -> None:
    """The scheduler's own outputs tell hits in HBM from loads, which a RequestOutput does not.

    Both callbacks run on the replica's event loop, before vLLM's own code. `on_request` gets the engine's id for each
    sample, in the context that added the request. `on_outputs` gets each step's outputs, and may change them.
    """
    add_request = processor.add_request
    process_outputs = processor.process_outputs

    def report_and_add(request: EngineCoreRequest, *args: object, **kwargs: object) -> object:
        on_request(request.request_id)
        return add_request(request, *args, **kwargs)

    def report_and_process(outputs: list[EngineCoreOutput], *args: object, **kwargs: object) -> object:
        on_outputs(outputs)
        return process_outputs(outputs, *args, **kwargs)

    processor.add_request = report_and_add
    processor.process_outputs = report_and_process
