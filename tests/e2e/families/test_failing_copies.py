import pytest

from tests.e2e.families.conftest import CHUNK, ENGINE_ARGS, for_each
from tests.e2e.faults import injected
from tests.e2e.harness import assert_same, hits, tiers, tokens

pytestmark = pytest.mark.e2e


def failing(grid, copies):
    return injected(grid, f"failing {copies}", *grid.descendants())


@for_each(*ENGINE_ARGS)
def test_loads_that_fail_halfway_are_recomputed_beside_a_running_request(grid, model):
    prompts = [tokens(3 * CHUNK + 5) for _ in range(2)]
    running = tokens(20)
    reference = grid.complete([running, *prompts], model=model)
    grid.flush()
    grid.clear("hbm")
    with failing(grid, "loads"):
        answer = grid.complete([running, *prompts], model=model)
    assert hits(answer) == 0
    assert_same(answer, reference)
    assert_same(grid.complete([running, *prompts], model=model), reference)  # from what the recompute left in HBM
    grid.flush()
    grid.clear("hbm")
    answer = grid.complete([running, *prompts], model=model)
    assert answer["kvgrid"]["cached"] == tiers(dram=6 * CHUNK)
    assert_same(answer, reference)


@for_each(*ENGINE_ARGS)
def test_a_store_that_fails_halfway_is_never_served_and_is_made_again(grid, model):
    prompt = tokens(3 * CHUNK + 5)
    with failing(grid, "stores"):
        reference = grid.complete(prompt, model=model)
        grid.flush()
    for restored in (0, 3 * CHUNK):
        grid.clear("hbm")
        answer = grid.complete(prompt, model=model)
        assert answer["kvgrid"]["cached"] == tiers(dram=restored)
        assert_same(answer, reference)
        grid.flush()
