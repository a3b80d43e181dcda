import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgrid.config.settings import Limits
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.json_shape import _Shape, check_shape

LIMITS = Limits(json_depth=8, json_values=1000)
TEXTS = st.text('"\\[]{},n\n∀', max_size=6)
VALUES = st.recursive(
    TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=9
)


def depth_and_values(value):
    if not isinstance(value, list | dict):
        return 0, 2 * isinstance(value, str)
    members = [*value, *value.values()] if isinstance(value, dict) else value
    inner = [depth_and_values(member) for member in members]
    commas = max(0, len(value) - 1)
    return 1 + max((depth for depth, _ in inner), default=0), 4 + commas + sum(values for _, values in inner)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(VALUES, st.integers(1, 7))
def test_the_text_shows_the_parsed_values_shape_wherever_it_is_cut(value, step):
    text = json.dumps(value, ensure_ascii=False).encode()
    shape = _Shape()
    for start in range(0, len(text), step):
        shape.add(text[start : start + step])
    assert (shape.max_depth, shape.values) == depth_and_values(value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
async def test_neither_a_duplicate_key_nor_an_encoding_hides_depth(encoding):
    def nested(depth):  # in UTF-16, the first character has the byte of a quotation mark
        return f'{{"text": "∀{"[" * 50}", "x": {"[" * (depth - 1)}{"]" * (depth - 1)}, "x": 1}}'.encode(encoding)

    await check_shape(nested(8), LIMITS)
    for depth in (9, 100_000):
        with pytest.raises(Refusal, match="json_depth"):
            await check_shape(nested(depth), LIMITS)


@pytest.mark.parametrize(("item", "allowed"), [("1", 997), ('""', 332), ("{}", 199)])
async def test_a_value_counts_by_the_memory_that_it_would_take(item, allowed):
    await check_shape(f"[{','.join([item] * allowed)}]".encode(), LIMITS)
    with pytest.raises(Refusal, match="json_values"):
        await check_shape(f"[{','.join([item] * (allowed + 1))}]".encode(), LIMITS)
