from types import SimpleNamespace

import pytest

from kvgrid.engine.connector.options import SlotLayout
from kvgrid.engine.connector.subgroups import Subgroups


def subgroups_of(*kv_groups):
    """Each KV group is its block size and its window in blocks. A depth has 256 tokens, and a chunk one block."""
    configs = [
        SimpleNamespace(group_id=number, tokens_per_block=block_tokens, sliding_window_size_in_chunks=window)
        for number, (block_tokens, window) in enumerate(kv_groups)
    ]
    return Subgroups(configs, SlotLayout(4, blocks_per_chunk=1, block_bytes=1, ranks=1, hashes_per_block=64))


def test_kv_groups_of_one_block_size_are_one_group_each():
    assert subgroups_of((256, 3), (256, None)).groups.windows == (3, None)


@pytest.mark.parametrize("end_depth", [1, 2, 5])
def test_a_hit_needs_exactly_the_chunks_that_vllm_looks_up(end_depth):
    kv_groups = [(256, None), (128, 3), (4, 2), (64, None), (8, 16), (32, 17)]
    subgroups = subgroups_of(*kv_groups)
    looked_up = []
    for number, (block_tokens, window) in enumerate(kv_groups):
        ends = range(block_tokens, end_depth * 256 + 1, block_tokens)
        looked_up += [subgroups.position(number, end) for end in (ends[-window:] if window else ends)]
    assert sorted(looked_up) == subgroups.groups.needed(0, end_depth)
    assert [subgroups.slot_count(number) for number in subgroups.kv_groups] == [1, 2, 2, 4, 16, 8]
