"""Reads how far each of the engine's requests has got, from the state that vLLM's output processor keeps anyway.

An answer states its usage only at its end, and a stream only if asked to. Counting tokens as they pass would add work
to each. So the replica holds on to vLLM's own state of a request, and reads it when it needs the counts.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.output_processor import OutputProcessor, RequestState


class Sample:
    """One request of the engine's: one of the `n` samples of a prompt. It stays readable after the request's end."""

    def __init__(self, state: "RequestState") -> None:
        self._state = state

    @property
    def is_prefilled(self) -> bool:
        return not self._state.is_prefilling

    @property
    def is_pooled(self) -> bool:
        """Whether it asks for an embedding, and not for tokens."""
        return self._state.detokenizer is None

    @property
    def prompt_tokens(self) -> int:
        return int(self._state.prompt_len)

    @property
    def cached_tokens(self) -> int:
        return int(self._state.num_cached_tokens)

    @property
    def output_tokens(self) -> int:
        detokenizer = self._state.detokenizer
        return 0 if detokenizer is None else int(detokenizer.num_output_tokens())


def watch_samples(processor: "OutputProcessor", on_sample: Callable[[Sample], None]) -> None:
    """`on_sample` runs on the replica's event loop, in the context that added the request."""
    add_request = processor.add_request

    def add_and_report(request: "EngineCoreRequest", *args: object, **kwargs: object) -> None:
        add_request(request, *args, **kwargs)
        on_sample(Sample(processor.request_states[request.request_id]))

    processor.add_request = add_and_report
