"""A prompt's way into the engine, with a shard that advises a split."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from kvgrid.engine.admission import Admission, EnginePrompt
from kvgrid.messages import Call, Geometry
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.protocol import Shortfall, Split, Staged
from tests.support import keys_of

KEYS = keys_of("prompt", 4)
GEOMETRY = Geometry(b"namespace", 10, 100, 1)
ADVICE = Staged(1, 1, 0, 0, [Tier.DISK] * 4, 1, 4, 0, shortfall=Shortfall.SPLIT, split=Split(1, 3, 10))
TAIL = replace(ADVICE, lease=2, first=3, positions=[3], offsets=[4096])


def splitting_cache(released):
    async def stage(request):
        return ADVICE

    async def stage_tail(request, advised):
        return TAIL

    return SimpleNamespace(
        geometry=GEOMETRY,
        calls=0,
        cost_to_beat=lambda restore: None,
        request=lambda keys, tokens, reads, may_split: GEOMETRY.stage(keys, tokens, 1, 10),
        stage=stage,
        stage_tail=stage_tail,
        release=lambda staged, reached_engine: released.append(staged),
    )


@pytest.mark.parametrize("stores", [True, False])
async def test_the_front_of_a_split_loads_nothing_and_stores_as_its_request_may(stores):
    fronts, released = [], []

    async def compute_front(tokens, cache_params):
        fronts.append((tokens, cache_params))
        return range(100, tokens)

    call = Call("POST", "/v1/completions", [], b"", "acme", stores=stores)
    admission = Admission(splitting_cache(released), call, None, lambda: None)
    record = await admission.admit(EnginePrompt(450, 1, 1, None, True, lambda _: KEYS, compute_front))
    ((tokens, front),) = fronts
    assert (tokens, front.keys, front.stores) == (300, KEYS[:3], stores)
    assert (front.staged.first, front.staged.offsets, len(front.staged.tiers)) == (0, [], 3)
    assert (record.front, record.cache_params.staged) == (range(100, 300), TAIL)
    admission.close()
    assert released == [TAIL]
