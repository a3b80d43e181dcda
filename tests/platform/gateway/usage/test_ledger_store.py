"""The totals over gateways that come and go, with a stand-in for Ray's head that can stop a caller at any call."""

import asyncio
import random
from unittest.mock import AsyncMock, Mock

import pytest

from kvgrid.gateway.admin.usage import history, usage_answer, usage_status
from kvgrid.gateway.usage.book import UsageBook
from kvgrid.gateway.usage.ledger import Ledger
from kvgrid.gateway.usage.ledger_store import LedgerStore
from kvgrid.relay.channel import Usage
from tests.usage_support import FakeHead, finished_request

USAGE = Usage(cached={"hbm": 10, "disk": 20}, missed={"new": 3}, output_tokens=5, prefill_saved_s=0.5)


def ledger_of(requests, since=100.0, tenant="acme", model="m"):
    ledger = Ledger(since)
    for _ in range(requests):
        ledger.count(tenant, model, USAGE)
    return ledger


def requests_in(total):
    return sum(tally.requests for models in total.tenants.values() for tally in models.values())


async def test_the_total_is_the_sum_over_gateways_by_tenant_and_model():
    store = LedgerStore(FakeHead(), "app")
    await store.save("a", ledger_of(1, since=200.0))
    await store.save("a", ledger_of(2, since=200.0))
    await store.save("b", ledger_of(3, since=100.0, model="other"))
    await store.save("c", ledger_of(1, since=300.0, tenant="beta"))
    total = await store.total()

    def counts(n):
        cached = {"hbm": 10 * n, "dram": 0, "disk": 20 * n, "remote": 0}
        tokens = {"prompt_tokens": 33 * n, "cached_tokens": 30 * n, "output_tokens": 5 * n}
        return {"requests": n, **tokens, "cached": cached}

    assert usage_answer(total, ["acme", "idle"]) == {
        "since": 100.0,
        "tenants": {
            "acme": counts(5) | {"models": {"m": counts(2), "other": counts(3)}},
            "idle": counts(0) | {"models": {}},
        },
    }
    status = usage_status(total)
    assert (status["cached"], status["missed"], status["prefill_saved_s"]) == (counts(6)["cached"], {"new": 18}, 3.0)
    assert [sum(step[source] for step in history(total)) for source in ("disk", "computed")] == [120, 18]


async def test_applications_do_not_see_each_others_usage():
    head = FakeHead()
    await LedgerStore(head, "app/gateway").save("a", ledger_of(1))
    await LedgerStore(head, "app2").save("a", ledger_of(1))
    assert requests_in(await LedgerStore(head, "app").total()) == 0


def test_the_history_keeps_only_its_last_steps(monkeypatch):
    ledger = Ledger(0.0)
    for step in range(200):
        monkeypatch.setattr("kvgrid.gateway.usage.ledger.current_step", lambda step=step: 10 * step)
        ledger.count("acme", "m", USAGE)
    assert list(ledger.history) == list(range(1100, 2000, 10))


@pytest.mark.parametrize("seed", range(8))
async def test_no_total_falls_or_doubles_while_gateways_start_die_and_archive_at_once(seed):
    rng = random.Random(seed)
    head = FakeHead(rng)
    store = LedgerStore(head, "app")
    saved = started = 0

    async def gateway(name):
        nonlocal saved, started
        head.actors.add(name)
        archiving = asyncio.create_task(store.archive_ended())
        for requests in range(1, rng.randint(2, 4)):
            started += 1
            await store.save(name, ledger_of(requests))
            saved += 1
        if rng.random() < 0.3:
            archiving.cancel()
        await asyncio.gather(archiving, return_exceptions=True)
        head.actors.remove(name)

    async def one_after_another(lane):
        for number in range(5):
            await gateway(f"{lane}-{number}")

    async with asyncio.TaskGroup() as group:
        lanes = [group.create_task(one_after_another(lane)) for lane in range(3)]
        while not all(lane.done() for lane in lanes):
            at_least = saved
            assert at_least <= requests_in(await store.total()) <= started
    await store.archive_ended()
    total = await store.total()
    assert (requests_in(total), total.since, len(head.values)) == (saved, 100.0, 1)


async def test_a_late_write_of_an_archived_gateway_counts_nothing_twice():
    store = LedgerStore(FakeHead(), "app")
    await store.save("cut-off", ledger_of(2))
    await store.archive_ended()
    await store.save("cut-off", ledger_of(2))
    assert requests_in(await store.total()) == 2


def new_book(head, name):
    head.actors.add(name)
    return UsageBook(LedgerStore(head, "app"), name, Mock(wait_for_export=AsyncMock()))


async def test_a_gateway_shows_its_own_requests_at_once_and_another_shows_them_once_they_are_saved():
    head = FakeHead()
    first, second = new_book(head, "a"), new_book(head, "b")
    finished_request(first, USAGE)
    assert requests_in(await second.total()) == 0
    assert requests_in(await first.total()) == 1
    finished_request(first, USAGE)
    await first.close()
    assert requests_in(await second.total()) == 2


@pytest.mark.parametrize("failure", ["refused", "answer lost"])
async def test_what_is_counted_while_the_head_is_away_is_saved_once_when_it_is_back(failure, monkeypatch):
    monkeypatch.setattr("kvgrid.gateway.usage.book._SAVE_INTERVAL_S", 0)
    head = FakeHead()
    book = new_book(head, "a")
    head.failure = failure
    book.start()
    finished_request(book, USAGE)
    with pytest.raises(ConnectionError):
        await book.total()
    head.failure = None
    async with asyncio.timeout(10):
        while requests_in(await LedgerStore(head, "app").total()) == 0:
            pass
    assert requests_in(await book.total()) == 1
    await book.close()


async def test_callers_that_come_together_share_one_read():
    head = FakeHead()
    book = new_book(head, "a")
    await asyncio.gather(*(book.total() for _ in range(100)))
    assert head.calls == 3  # a save, a list of keys, and their values
