"""Tiny runs of `benchmarks.shard_scale --large`. It raises if a chunk is not found, does not hit, or is left over."""

import pytest

from benchmarks import shard_scale
from kvgrid_cache.disk import tier

pytestmark = pytest.mark.e2e


@pytest.mark.parametrize("real_file", [True, False], ids=["file", "no-io"])
def test_a_large_shard_goes_through_every_phase(tmp_path, monkeypatch, real_file):
    monkeypatch.setattr(tier, "_MAX_SLOTS_TO_WAIT_FOR", 0)
    monkeypatch.setattr(shard_scale, "_DRIVE_BYTES", 10**11)
    monkeypatch.setattr(shard_scale.large_shard, "_DRAIN_S", 0.1)
    figures = shard_scale.large(tmp_path, 2000, real_file)
    chunks = {name: phase.chunks_after for name, phase in figures.phases.items()}
    assert chunks["pin"] > chunks["lower a quota"] > chunks["evict a prompt"] > chunks["purge a tenant"] > 0
    assert len(figures.verdicts()) == 3
