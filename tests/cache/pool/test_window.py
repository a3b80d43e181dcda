import pytest

from kvgrid_cache.pool.window import window_bytes
from tests.support import MIB

GIB = 1 << 30


@pytest.mark.parametrize("gbits", [1, 25, 400])
@pytest.mark.parametrize("delay_s", [0.0001, 0.002, 0.08])
@pytest.mark.parametrize("chunk", [MIB, 96 * MIB])
def test_a_window_grows_until_the_link_is_full_and_no_further(gbits, delay_s, chunk):
    link = gbits * 1e9 / 8
    rate = None
    for _ in range(20):
        window = window_bytes(rate, delay_s, chunk, max_bytes=100 * GIB)
        rate = min(link, window / delay_s)
    assert rate == link
    assert 2 * link * delay_s < window <= link


def test_three_of_the_largest_chunks_overlap_unless_the_link_is_slow():
    assert window_bytes(None, 0, 96 * MIB, GIB) == window_bytes(1e9, 0, 96 * MIB, GIB) == 3 * 96 * MIB
    assert window_bytes(5e6, 0, 96 * MIB, GIB) < 96 * MIB


def test_neither_a_fast_link_nor_a_late_holder_widens_the_window_without_end():
    assert window_bytes(50e9, 0.01, MIB, GIB) == GIB
    assert window_bytes(1e9, 20, MIB, 100 * GIB) < 1e9
