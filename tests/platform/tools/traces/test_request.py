import pytest

from kvgrid.tools.traces.request import Request, chained_ids, reshape
from tests.trace_samples import shared_length


@pytest.mark.parametrize(("scale", "block_tokens"), [(1 / 64, 1), (1 / 100, 1), (0.3, 16), (1, 256), (1, 16), (2, 1)])
def test_reshaping_keeps_the_shared_fraction(scale, block_tokens):
    first, second = (
        reshape(Request(6400, 128, chained_ids([0] * 60 + [branch] * 40, 0), 64), scale, block_tokens)
        for branch in (1, 2)
    )
    assert (first.prompt_tokens, first.output_tokens) == (int(6400 * scale), round(128 * scale))
    shared = shared_length(first.blocks, second.blocks)
    assert shared == int(3840 * scale / block_tokens) == len({*first.blocks} & {*second.blocks})
