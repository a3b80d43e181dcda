import numpy as np
import pytest

from kvgrid.engine.connector.copy_plan import PIECE_BYTES, CopyPlan, plan_copies, split_at_pieces

PAGE_BYTES = [8, 24]
BLOCKS_PER_CHUNK = 4


@pytest.mark.parametrize("seed", range(20))
def test_merged_copies_move_the_same_bytes_as_one_copy_per_page(seed):
    rng = np.random.default_rng(seed)
    first = rng.integers(8)
    count = rng.integers(1, 12)
    blocks = np.sort(rng.choice(14, count, replace=False))[:: rng.choice([1, -1])]
    pages = np.array([layer * 10_000 + blocks * size for layer, size in enumerate(PAGE_BYTES)])
    slices = [int(slot) * 128 for slot in rng.permutation(4)]
    expected = {}
    for layer, size in enumerate(PAGE_BYTES):
        for position, page in enumerate(pages[layer], first % BLOCKS_PER_CHUNK):
            chunk, block = divmod(position, BLOCKS_PER_CHUNK)
            host = slices[chunk] + sum(PAGE_BYTES[:layer]) * BLOCKS_PER_CHUNK + block * size
            expected |= {page + byte: host + byte for byte in range(size)}
    plan = plan_copies(pages, np.array(PAGE_BYTES), slices, first, BLOCKS_PER_CHUNK)
    copies = zip(*plan, strict=True)
    assert {device + byte: host + byte for device, host, size in copies for byte in range(size)} == expected


def test_a_copy_is_cut_where_it_would_cross_into_the_next_piece():
    arena = 4096
    piece = PIECE_BYTES
    copies = [(100, 0, piece), (200, piece - 8, 24), (300, 2 * piece, 8), (400, 3 * piece - 1, 2 * piece + 3)]
    device, offsets, sizes = np.array(copies).T
    plan = split_at_pieces(CopyPlan(device, arena + offsets, sizes), arena)
    assert list(zip(plan.device, plan.host - arena, plan.sizes, strict=True)) == [
        (100, 0, piece),
        (200, piece - 8, 8),
        (208, piece, 16),
        (300, 2 * piece, 8),
        (400, 3 * piece - 1, 1),
        (401, 3 * piece, piece),
        (401 + piece, 4 * piece, piece),
        (401 + 2 * piece, 5 * piece, 2),
    ]
