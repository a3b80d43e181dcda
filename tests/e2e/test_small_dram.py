"""A server of its own, whose DRAM tier holds a quarter of one prompt."""

import pytest

from tests.e2e.harness import assert_same, kvgrid_up, tiers, tokens

pytestmark = [pytest.mark.e2e, pytest.mark.long]

FLAGS = ["--served-model-name", "tiny", "--max-model-len", "4200", "--num-gpu-blocks-override", "600"]


def test_prefixes_of_four_times_the_dram_tier_come_back_whole_with_the_same_logprobs(tiny_model, tmp_path):
    grid = kvgrid_up(
        tiny_model, tmp_path, "--dram", "1MiB", "--disk", "64MiB", "--restore", "always", engine_flags=FLAGS
    )
    try:
        grid.ready()
        assert grid.status()["replicas"][0]["chunk_bytes"] == (1 << 20) // 4
        prompts = [tokens(16 * 256 + 5) for _ in range(2)]
        computed = grid.complete(prompts)
        assert computed["kvgrid"]["cached"] == tiers()
        grid.clear("hbm", "dram")
        restored = grid.complete(prompts)
        assert (restored["kvgrid"]["cached"], restored["kvgrid"]["missed"]) == (tiers(disk=2 * 4096), {"new": 10})
        assert_same(restored, computed)
        grid.assert_idle()
    finally:
        grid.stop()
