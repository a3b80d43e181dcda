"""Real engines with several KV groups, or with a LoRA adapter, name their chunks as each release did."""

import pytest

from tests.e2e.harness import tokens
from tests.released import formula
from tests.released.stored import RELEASES, recorded

pytestmark = pytest.mark.e2e


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    ("family", "adapter"), [("sliding_window", None), ("delta_net", None), ("vision", None), ("vision", "red")]
)
def test_a_chunk_is_stored_under_the_key_of_the_release(grid, release, family, adapter):
    """A pin is named after its last key, and is refused unless the engine has stored the chunks under those keys."""
    prompt = tokens(200)
    model = adapter or family
    pin = grid.post("/cache/pin", {"request": {"model": model, "prompt": prompt}, "ttl": 60})["pin"]
    grid.post("/cache/unpin", {"pin": pin})
    identity = recorded(release, "families")[family]
    assert pin == formula.pin_name(identity, grid.models / family, prompt, adapter and grid.models / adapter)
