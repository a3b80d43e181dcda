"""A call's prompts on their way into the engine, with a shard and an engine that the test scripts."""

import asyncio
from types import SimpleNamespace

import pytest

from kvgrid.config.settings import CacheSettings
from kvgrid.engine.admission import Admission
from kvgrid.engine.cache_client import CacheClient
from kvgrid.engine.prompts import Hits, IncomingPrompt
from kvgrid.messages import Call, Geometry
from kvgrid_cache.client.params import RestoreOutcome
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.protocol import Pipeline, Plan, Shortfall, Split, Staged
from tests.support import keys_of

KEYS = keys_of("prompt", 4)
GATEWAY_KEYS = keys_of("as the gateway derived them", 4)
GEOMETRY = Geometry(b"namespace", block_tokens=10, chunk_tokens=100, chunk_bytes=1)
ARENA = 9


async def run_ready_tasks():
    for _ in range(10):
        await asyncio.sleep(0)


class Replica:
    """A real cache client. The test answers its requests to the shard, and sees where each lease ends."""

    def __init__(self):
        self.requests = []
        self.cancelled = []
        """The leases of the requests that were cancelled unanswered. The real link releases those itself."""
        self.released_to_shard = []
        self.ended_in_engine = []
        self.fronts = []
        self.waits = []
        self.first_tokens = 0
        self._answers = []
        control = SimpleNamespace(poll=asyncio.Event().wait, end_lease=self._end_lease)
        engine = SimpleNamespace(prefill_meter=SimpleNamespace(cost=None), keeps_prefixes=True, control=control)
        link = SimpleNamespace(stage=self._stage, send=lambda _, release: self.released_to_shard.append(release.lease))
        self.cache = CacheClient("replica", engine, GEOMETRY, CacheSettings(), link, EmbeddedFeed(), self.waits.append)

    def open(self, bypass=None, **call):
        return Admission(self.cache, Call("POST", "/", [], b"", "acme", **call), bypass, self._on_first_token)

    async def admit(self, admission, **changes):
        """Returns the task that admits the prompt, once that has to wait."""
        prompt = IncomingPrompt(450, 1, 1, None, True, lambda _: KEYS, self._compute_front)
        task = asyncio.create_task(admission.admit(prompt._replace(**changes)))
        await run_ready_tasks()
        return task

    async def stage(self):
        """Answers the last request with slots for all that it asked for, and returns its lease."""
        request = self.requests[-1]
        positions = list(range(request.first, 4))
        await self.answer(self._staged([Tier.DRAM] * 4, positions=positions, offsets=[4096 * p for p in positions]))
        return request.lease

    async def advise_split(self):
        split = Split(first=1, split_point=3, deadline_s=10)
        await self.answer(self._staged([Tier.DISK] * 4, shortfall=Shortfall.SPLIT, split=split))

    async def answer(self, staged):
        self._answers[-1].set_result(staged)
        await run_ready_tasks()

    async def fail(self, error):
        self._answers[-1].set_exception(error)
        await run_ready_tasks()

    async def finish_front(self):
        self.fronts[-1].computed.set_result(range(100, self.fronts[-1].tokens))
        await run_ready_tasks()

    async def ends(self):
        """Every end of a lease so far, by the way that it took."""
        await run_ready_tasks()
        ways = {"cancelled": self.cancelled, "shard": self.released_to_shard, "engine": self.ended_in_engine}
        return {way: leases for way, leases in ways.items() if leases}

    def _staged(self, tiers, **fields):
        request = self.requests[-1]
        return Staged(request.lease, ARENA, 0, 0, tiers, request.first, matched_length=4, evicted=0, **fields)

    async def _stage(self, request):
        self.requests.append(request)
        self._answers.append(asyncio.Future())
        try:
            return await self._answers[-1]
        except asyncio.CancelledError:
            self.cancelled.append(request.lease)
            raise

    async def _end_lease(self, lease, arena):
        assert arena == ARENA
        self.ended_in_engine.append(lease)

    async def _compute_front(self, tokens, cache_params):
        self.fronts.append(SimpleNamespace(tokens=tokens, cache_params=cache_params, computed=asyncio.Future()))
        return await self.fronts[-1].computed

    def _on_first_token(self):
        self.first_tokens += 1


@pytest.fixture
async def replica():
    replica = Replica()
    yield replica
    await replica.cache.close()


async def test_a_lease_ends_once_when_the_last_sample_has_its_first_token(replica):
    admission = replica.open()
    admitting = await replica.admit(admission, samples=2)
    lease = await replica.stage()
    prompt = await admitting
    prompt.prefilled(Hits(hbm=0, loaded=400))
    assert await replica.ends() == {}
    prompt.prefilled(Hits(hbm=400, loaded=0))
    assert await replica.ends() == {"engine": [lease]}
    admission.close()
    assert await replica.ends() == {"engine": [lease]}
    assert replica.first_tokens == 2
    assert admission.report() == {"cached": {"hbm": 0, "dram": 400, "disk": 0, "remote": 0}, "missed": {"new": 50}}


async def test_a_restore_with_no_lease_is_ended_too_and_is_reported_as_the_engine_saw_it(replica):
    admission = replica.open()
    admitting = await replica.admit(admission)
    plan = Plan(end=4, timeout_s=1)
    await replica.answer(replica._staged([Tier.DRAM] * 4, pipeline=Pipeline(plan, plan, window=2, ahead=2)))
    outcome = RestoreOutcome(Shortfall.DEADLINE, reread={1: Tier.DISK}, waited_s=100, loaded_after_s=100)
    (await admitting).prefilled(Hits(hbm=0, loaded=300), outcome)
    assert await replica.ends() == {"engine": [replica.requests[0].lease]}
    assert [wait >= 100 for wait in replica.waits] == [True]
    assert admission.report() == {
        "cached": {"hbm": 0, "dram": 200, "disk": 100, "remote": 0},
        "missed": {"deadline": 100, "new": 50},
        "shortfall": "deadline",
    }


async def test_a_call_that_ends_before_its_first_tokens_ends_each_lease_in_the_engine(replica):
    admission = replica.open()
    leases = []
    for _ in range(2):
        await replica.admit(admission)
        leases.append(await replica.stage())
    admission.close()
    assert await replica.ends() == {"engine": leases}
    assert admission.token_counts() == []


async def test_the_shard_is_asked_only_for_what_hbm_lacks_and_hears_of_the_other_calls(replica):
    replica.cache.hbm.update([KEYS[0], KEYS[2]])
    replica.open()
    replica.open().close()
    await replica.admit(replica.open())
    await replica.stage()
    assert [(request.first, request.concurrent_requests) for request in replica.requests] == [(1, 1)]


async def test_a_prefetch_that_suits_the_prompt_is_its_only_request(replica):
    admission = replica.open()
    admission.prefetch(GATEWAY_KEYS, 450, may_split=True)
    admitting = await replica.admit(admission)
    lease = await replica.stage()
    assert (await admitting).cache_params.keys == GATEWAY_KEYS
    admission.close()
    assert len(replica.requests) == 1
    assert await replica.ends() == {"engine": [lease]}


@pytest.mark.parametrize(
    ("gateway_keys", "may_hit", "first"),
    [(GATEWAY_KEYS[:3], True, 0), (GATEWAY_KEYS, False, 4)],
    ids=["another length", "may not hit"],
)
async def test_a_prefetch_that_does_not_suit_the_prompt_is_released(replica, gateway_keys, may_hit, first):
    admission = replica.open()
    admission.prefetch(gateway_keys, 100 * len(gateway_keys) + 50, may_split=True)
    await run_ready_tasks()
    prefetched = await replica.stage()
    admitting = await replica.admit(admission, may_hit=may_hit)
    await replica.stage()
    assert ((await admitting).cache_params.keys, replica.requests[-1].first) == (KEYS, first)
    assert await replica.ends() == {"shard": [prefetched]}


@pytest.mark.parametrize("way", ["cancelled", "shard"])
async def test_a_prefetch_ends_with_a_call_that_vllm_refused(replica, way):
    admission = replica.open()
    admission.prefetch(GATEWAY_KEYS, 450, may_split=True)
    await run_ready_tasks()
    if way == "shard":
        await replica.stage()
    admission.close()
    assert await replica.ends() == {way: [replica.requests[0].lease]}


@pytest.mark.parametrize("stores", [True, False])
async def test_the_front_of_a_split_loads_nothing_and_stores_as_its_request_may(replica, stores):
    admission = replica.open(stores=stores)
    admitting = await replica.admit(admission)
    await replica.advise_split()
    (front,) = replica.fronts
    assert (front.tokens, front.cache_params.keys, front.cache_params.stores) == (300, KEYS[:3], stores)
    front_staged = front.cache_params.staged
    assert (front_staged.first, front_staged.offsets, len(front_staged.tiers)) == (0, [], 3)
    tail_lease = await replica.stage()
    await replica.finish_front()
    prompt = await admitting
    assert (prompt.front, prompt.staged.lease, prompt.staged.positions) == (range(100, 300), tail_lease, [3])
    admission.close()
    assert await replica.ends() == {"engine": [tail_lease]}


async def test_a_split_is_reported_with_the_tiers_that_the_request_found_on_arrival(replica):
    admission = replica.open()
    admitting = await replica.admit(admission)
    await replica.advise_split()
    await replica.finish_front()
    await replica.stage()
    (await admitting).prefilled(Hits(hbm=300, loaded=100))
    assert admission.report() == {
        "cached": {"hbm": 100, "dram": 0, "disk": 100, "remote": 0},
        "missed": {"split": 200, "new": 50},
        "shortfall": "split",
    }


@pytest.mark.parametrize(
    ("steps", "way"),
    [
        ([], "cancelled"),
        (["advise_split"], "cancelled"),
        (["advise_split", "stage"], "shard"),
        (["advise_split", "finish_front"], "cancelled"),
    ],
    ids=["the shard", "front and tail", "the front", "the tail"],
)
async def test_a_prompt_that_is_cancelled_while_it_waits_leaves_no_lease_and_no_work(replica, steps, way):
    admission = replica.open()
    admitting = await replica.admit(admission)
    for step in steps:
        await getattr(replica, step)()
    admitting.cancel()
    expected = {way: [replica.requests[-1].lease]}
    assert await replica.ends() == expected
    assert admitting.cancelled()
    assert all(front.computed.done() for front in replica.fronts)
    admission.close()
    assert await replica.ends() == expected


async def test_a_prompt_that_is_cancelled_just_as_the_shard_answers_releases_that_lease(replica):
    admitting = await replica.admit(replica.open())
    answering = asyncio.create_task(replica.stage())
    await asyncio.sleep(0)  # the shard answers
    await asyncio.sleep(0)  # the task that waits for it ends
    admitting.cancel()
    assert await replica.ends() == {"shard": [await answering]}


async def test_a_lease_that_arrives_after_the_call_has_ended_is_ended_at_once(replica):
    admission = replica.open()
    admitting = await replica.admit(admission)
    admission.close()
    lease = await replica.stage()
    assert admitting.cancelled()
    assert await replica.ends() == {"engine": [lease]}


async def test_no_split_starts_after_the_call_has_ended(replica):
    admission = replica.open()
    admitting = await replica.admit(admission)
    admission.close()
    await replica.advise_split()
    assert admitting.cancelled()
    assert (len(replica.requests), replica.fronts) == (1, [])


@pytest.mark.parametrize("cause", ["the call ends", "the engine fails"])
async def test_a_split_whose_front_stops_releases_its_tail(replica, cause):
    admission = replica.open()
    admitting = await replica.admit(admission)
    await replica.advise_split()
    tail_lease = await replica.stage()
    if cause == "the call ends":
        admission.close()
    else:
        replica.fronts[0].computed.set_exception(RuntimeError())
    assert await replica.ends() == {"shard": [tail_lease]}
    with pytest.raises(asyncio.CancelledError if cause == "the call ends" else RuntimeError):
        await admitting


async def test_a_prompt_goes_on_without_a_shard(replica):
    admission = replica.open()
    admitting = await replica.admit(admission)
    await replica.answer(None)
    (await admitting).prefilled(Hits(hbm=0, loaded=0))
    report = admission.report()
    assert (report["missed"], report["shortfall"]) == ({"shard_unavailable": 450}, "shard_unavailable")
    assert await replica.ends() == {}


@pytest.mark.parametrize(
    ("call", "prompt", "missed", "bypass"),
    [
        ({"bypass": "the engine's reason"}, {}, {"bypassed": 450}, "the engine's reason"),
        ({}, {"bypass": "the prompt's reason"}, {"bypassed": 450}, "the prompt's reason"),
        ({"beam_search": True}, {}, {"bypassed": 450}, "kvgrid cannot cache beam search"),
        ({}, {"tokens": 50, "max_output_tokens": 49}, {"new": 50}, None),
    ],
    ids=["engine", "prompt", "beam search", "too short"],
)
async def test_a_prompt_that_cannot_use_the_cache_never_asks_the_shard(replica, call, prompt, missed, bypass):
    admission = replica.open(**call)
    if call:
        admission.prefetch(GATEWAY_KEYS, 450, may_split=True)
    admitted = (await replica.admit(admission, **prompt)).result()
    admitted.prefilled(Hits(hbm=0, loaded=0))
    assert (admitted.cache_params, replica.requests) == (None, [])
    assert (admission.report()["missed"], admission.report().get("bypass")) == (missed, bypass)


async def test_a_staging_that_fails_raises_its_error_once(replica):
    unhandled = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: unhandled.append(context))
    admitting = await replica.admit(replica.open())
    await replica.fail(RuntimeError("the link broke"))
    with pytest.raises(RuntimeError, match="the link broke"):
        await admitting
    assert await replica.ends() == {}
    assert unhandled == []


@pytest.mark.parametrize(("tokens", "depths"), [(400, 3), (401, 3), (402, 4)])
async def test_a_prefetch_suits_a_prompt_whose_hashes_look_ahead(replica, tokens, depths):
    replica.cache.geometry = GEOMETRY._replace(lookahead_tokens=2)
    admission = replica.open()
    admission.prefetch(GATEWAY_KEYS[:depths], tokens, may_split=True)
    admitting = await replica.admit(admission, tokens=tokens)
    assert [(request.keys, request.limit) for request in replica.requests] == [(GATEWAY_KEYS[:depths], depths)]
    admitting.cancel()


async def test_the_front_of_a_split_includes_the_tokens_that_its_last_hash_covers(replica):
    replica.cache.geometry = GEOMETRY._replace(lookahead_tokens=2)
    admission = replica.open()
    admitting = await replica.admit(admission)
    await replica.advise_split()
    assert replica.fronts[0].tokens == 302
    await replica.finish_front()
    await replica.stage()
    (await admitting).prefilled(Hits(hbm=300, loaded=100))
    report = admission.report()
    assert (report["cached"]["disk"], report["missed"]) == (100, {"split": 200, "new": 50})


async def test_a_request_that_ends_before_its_first_key_never_asks_the_shard(replica):
    replica.cache.geometry = GEOMETRY._replace(lookahead_tokens=2)
    admitting = await replica.admit(replica.open(), tokens=100, max_output_tokens=1)
    assert admitting.result().too_short
