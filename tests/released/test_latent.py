"""Release f25a8d7 stored every rank's copy of latent KV. Those chunks must hit, and are then kept as one copy."""

import pytest

from tests.e2e.harness import assert_same, tiers
from tests.released.latent import CHUNK, RANKS, serve
from tests.released.stored import recorded, unpack_cache

pytestmark = [pytest.mark.e2e, pytest.mark.long]
RELEASE = "f25a8d7-latent"
HEADER_BYTES = 4096
RUN = recorded(RELEASE, "cache")


@pytest.fixture
def grid(tmp_path):
    unpack_cache(RELEASE, tmp_path / "cache")
    server = serve(tmp_path)
    yield server
    server.stop()


def restore_from_disk(grid):
    """Checks the answer against the release's own, and returns the shard's status once it has written all."""
    answer = grid.complete(RUN["prompt"], logprobs=5)
    assert answer["kvgrid"]["cached"] == tiers(disk=RUN["chunks"] * CHUNK)
    assert_same(answer, RUN["answer"])
    expected = RUN["answer"]["choices"][0]["logprobs"]["top_logprobs"]
    assert answer["choices"][0]["logprobs"]["top_logprobs"] == [pytest.approx(each, abs=1e-3) for each in expected]
    grid.flush()
    (shard,) = grid.status()["shards"]
    return shard


def test_its_chunks_hit_with_its_logprobs_and_take_half_the_bytes_afterwards(grid):
    status = grid.status()
    (shard,) = status["shards"]
    (replica,) = status["replicas"]
    assert (shard["id"], shard["disk"]["chunks"], shard["problems"]) == (RUN["shard"], RUN["chunks"], [])
    assert replica["namespace"] == RUN["namespace"]
    released_bytes = RUN["chunks"] * RUN["chunk_bytes"]

    first = restore_from_disk(grid)
    assert first["io"]["disk_read"]["bytes"] == released_bytes
    assert first["dram"]["used_bytes"] == released_bytes / RANKS
    assert first["io"]["disk_write"]["bytes"] == released_bytes / RANKS + RUN["chunks"] * HEADER_BYTES

    grid.clear("hbm", "dram")
    second = restore_from_disk(grid)
    assert second["io"]["disk_read"]["bytes"] - released_bytes == released_bytes / RANKS
    assert second["io"]["disk_write"]["bytes"] == first["io"]["disk_write"]["bytes"]
    grid.assert_idle()
