"""Tenants that take blocks from each other. `ByteRig` fails a step that reads a wrong byte."""

import random

import pytest

from kvgrid.engine.connector import late_stores
from tests.platform.engine.connector.test_pipelined import prompt_of, start  # noqa: F401
from tests.platform.engine.connector.test_round_trips import PLAIN, SMALL_FULL_BLOCKS

pytestmark = pytest.mark.e2e


async def test_a_request_that_has_loaded_its_prefix_gets_its_blocks_from_a_late_store(start, monkeypatch):  # noqa: F811
    monkeypatch.setattr(late_stores, "_PACED", late_stores.Limits(hold_s=60, stall_s=60, grace_s=0))
    prefix = prompt_of(1, seed=1)
    engine = await start(dram_slots=8, hbm_blocks=70, stored=[prefix])
    engine.drive.write_s = 60
    engine.drive.held_back = set(engine.keys(prefix))
    longer = prefix + [5] * 400
    request = engine.add(longer, await engine.stage(longer, stores=False))
    await engine.step()
    prompt = prompt_of(28)  # while the load lasts, it takes the blocks that the rest of that request needs
    await engine.step_until(engine.add(prompt, await engine.stage(prompt)).is_finished)
    assert engine.manager.late_stores
    engine.drive.held_back.clear()
    await engine.step_until(request.is_finished)


@pytest.mark.parametrize(
    ("groups", "options", "count"),
    [
        (PLAIN, {"hbm_blocks": 90, "batches_in_flight": 2}, 30),
        pytest.param(PLAIN, {"hbm_blocks": 90, "batches_in_flight": 2}, 300, marks=pytest.mark.long),
        pytest.param(PLAIN, {"hbm_blocks": 90, "drafts": 2}, 300, marks=pytest.mark.long),
        pytest.param(SMALL_FULL_BLOCKS, {"hbm_blocks": 220, "batches_in_flight": 2}, 300, marks=pytest.mark.long),
    ],
)
async def test_throttled_and_preempted_tenants_read_no_wrong_byte_and_all_end(
    start,  # noqa: F811
    monkeypatch,
    groups,
    options,
    count,
):
    from vllm.v1.request import RequestStatus

    from kvgrid.engine.fair.costs import Costs
    from kvgrid.engine.patches.fair_scheduler import FairScheduler
    from kvgrid.engine.patches.preemption import Preemption

    costs = Costs.of(4096, has_experts=False)._replace(short_step=2)
    monkeypatch.setattr(Costs, "of", lambda *_: costs)
    schedulers = []
    monkeypatch.setattr(
        FairScheduler, "clock", staticmethod(lambda: sum(each.current_step for each in schedulers) / 20)
    )
    preempted = []
    preempt = Preemption._preempt
    monkeypatch.setattr(Preemption, "_preempt", lambda *arguments: preempted.append(preempt(*arguments)))
    chance = random.Random(1)
    engine = await start(groups, dram_slots=24, **options)
    schedulers.append(engine.scheduler)
    texts = [prompt_of(12, seed) for seed in range(4)]
    requests = []
    was_throttled = False
    for _ in range(count):
        prompt = chance.choice(texts)[: chance.choice([70, 96, 260, 388])]
        tenant = chance.choice(["flood"] * 6 + ["light", "other"])
        requests.append(engine.add(prompt, await engine.stage(prompt), chance.choice([1, 5, 30]), tenant))
        for _ in range(chance.randrange(4)):
            await engine.step()
        if chance.random() < 0.2:
            engine.scheduler.finish_requests(chance.choice(requests[-4:]).request_id, RequestStatus.FINISHED_ABORTED)
        await engine.step_until(lambda: engine.scheduler.get_num_unfinished_requests() < 10)
        was_throttled |= any(account.is_throttled for account in engine.scheduler._accounts.busy)
    await engine.step_until(lambda: not engine.scheduler.has_requests())
    await engine.assert_idle()
    assert preempted and was_throttled and not engine.scheduler._accounts.busy
