"""Stored responses as a gateway uses them: by tenant and id, and in the clear."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple, TypedDict

from kvgrid.config.settings import ResponsesSettings
from kvgrid.responses.records import Outcome, Record, Records, RecordsHost, Terms
from kvgrid.responses.redis_records import RedisRecords
from kvgrid.responses.sealing import Unreadable, record_name, response_key, seal, unseal
from kvgrid_cache.index.address import IndexAddress
from kvgrid_cache.named_actor import NamedActor, proxy, supervisor_name
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.json import JsonObject
from kvgrid_cache.types.keys import tenant_tag

_CALL_TIMEOUT_S = 5.0
_SAVE_WAIT_S = 2.0
"""How long the end of an answer waits for its response to be stored."""
_SAVE_WAIT_WHILE_SLOW_S = 0.05
_TRIM_INTERVAL_S = 30.0
_CALLS_PER_TENANT = 4
"""All tenants share the connections to Redis and the threads that decrypt, so one must not take them all."""
_QUEUE_TIMEOUT_S = 15.0
_MS_PER_S = 1000
logger = logging.getLogger("ray.serve")

Item = Any
"""One item of the Responses API's `input` or `output`. vLLM judges its shape."""


class Turn(TypedDict):
    """What one response added to its conversation."""

    parent_key: str | None
    """In hexadecimal. A response's id therefore opens the turns before it, and no others."""
    input: list[Item]
    output: list[Item]


class Finished(NamedTuple):
    """A response that is to be stored."""

    tenant: str
    began_ms: int
    """When its request arrived."""
    response: JsonObject
    """With its `id`, and the `previous_response_id` if it has one."""
    inherited: list[Item]
    """The items that it took over from the previous response."""
    input: list[Item]
    output: list[Item]


def open_records(index: IndexAddress) -> Records:
    if index.redis_url is not None:
        return RedisRecords(index.redis_url, index.app, _CALL_TIMEOUT_S)
    supervisor = NamedActor(supervisor_name(index.app), RecordsHost)
    return proxy(Records, supervisor.within(_CALL_TIMEOUT_S).responses)


class ResponseStore:
    """Stores, finds and deletes responses. All but `save` raise ConnectionError if the records cannot be reached.

    A response that is unknown, damaged, expired or another tenant's is simply not found.
    """

    def __init__(self, records: Records, settings: ResponsesSettings, clock: Callable[[], float] = time.time) -> None:
        self._records = records
        self._settings = settings
        self._clock = clock
        self._saves = Background()
        self._calls = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_CALLS_PER_TENANT))
        self._is_slow = False
        self._is_failing = False

    def configure(self, settings: ResponsesSettings) -> None:
        self._settings = settings

    def now_ms(self) -> int:
        return int(self._clock() * _MS_PER_S)

    async def run(self) -> None:
        """Removes expired responses also while no new ones come."""
        try:
            while True:
                await asyncio.sleep(_TRIM_INTERVAL_S)
                with suppress(ConnectionError):
                    while await self._records.trim(self._terms()):
                        pass
        finally:
            await self._saves.close()

    async def save(self, finished: Finished) -> bool:
        """Returns whether the response is known to be stored. A save that is late goes on in the background.

        After a late one, the others hardly wait until one is quick again.
        """
        if not self._settings.size:
            return False
        saving = self._saves.spawn(self._save(finished))
        await asyncio.wait([saving], timeout=_SAVE_WAIT_WHILE_SLOW_S if self._is_slow else _SAVE_WAIT_S)
        if not saving.done():
            self._is_slow = True
            return False
        return not saving.cancelled() and saving.exception() is None and saving.result()

    async def response(self, tenant: str, response_id: str) -> JsonObject | None:
        key = response_key(tenant, response_id)
        async with self._calling(tenant):
            sealed = await self._records.response(self._terms(), _digest(tenant), record_name(key))
            if sealed is None:
                return None
            try:
                response: JsonObject = await asyncio.to_thread(unseal, key, "response", sealed)
            except Unreadable:
                return None
        return response

    async def turns(self, tenant: str, response_id: str) -> list[Turn] | None:
        """The conversation up to and with this response, oldest first."""
        key = response_key(tenant, response_id)
        async with self._calling(tenant):
            sealed = await self._records.turns(self._terms(), _digest(tenant), record_name(key))
            try:
                return await asyncio.to_thread(_unseal_chain, key, sealed)
            except Unreadable:
                return None

    async def delete(self, tenant: str, response_id: str) -> bool:
        name = record_name(response_key(tenant, response_id))
        async with self._calling(tenant):
            return await self._records.delete(self._terms(), _digest(tenant), name)

    async def purge(self, tenant: str) -> None:
        """Removes all of a tenant's responses. Those that are being generated will not be stored."""
        async with self._calling(tenant):
            await self._records.purge(self._terms(), _digest(tenant))

    @asynccontextmanager
    async def _calling(self, tenant: str) -> AsyncIterator[None]:
        """Waits behind the tenant's own calls, and words a failure for the client."""
        try:
            async with asyncio.timeout(_QUEUE_TIMEOUT_S), self._calls[tenant]:
                yield
        except (ConnectionError, TimeoutError) as error:
            reason = str(error) or "too many of this tenant's requests are waiting for them"
            raise ConnectionError(f"Stored responses cannot be reached: {reason}. Try again.") from None

    async def _save(self, finished: Finished) -> bool:
        began = time.monotonic()
        try:
            outcome = await self._put(finished, finished.response.get("previous_response_id"), finished.input)
            if outcome == "no_parent":  # it was dropped while this one was generated
                outcome = await self._put(finished, None, [*finished.inherited, *finished.input])
        except ConnectionError as error:
            if not self._is_failing:
                logger.warning("Responses cannot be stored for previous_response_id: %s", error)
            self._is_failing = True
            return False
        finally:
            self._is_slow = time.monotonic() - began > _SAVE_WAIT_S
        if self._is_failing:
            self._is_failing = False
            logger.info("Responses are stored again")
        return outcome == "stored"

    async def _put(self, finished: Finished, parent_id: str | None, items: list[Item]) -> Outcome:
        record = await asyncio.to_thread(_seal_record, finished, parent_id, items)
        return await self._records.put(self._terms(), _digest(finished.tenant), record, finished.began_ms)

    def _terms(self) -> Terms:
        return Terms(self.now_ms(), int(self._settings.lifetime * _MS_PER_S), self._settings.size)


def _digest(tenant: str) -> str:
    return tenant_tag(tenant).hex()


def _seal_record(finished: Finished, parent_id: str | None, items: list[Item]) -> Record:
    key = response_key(finished.tenant, finished.response["id"])
    parent_key = response_key(finished.tenant, parent_id) if parent_id else None
    turn = Turn(parent_key=parent_key.hex() if parent_key else None, input=items, output=finished.output)
    return Record(
        name=record_name(key),
        parent=record_name(parent_key) if parent_key else "",
        turn=seal(key, "turn", turn),
        response=seal(key, "response", finished.response),
    )


def _unseal_chain(key: bytes, newest_first: list[bytes]) -> list[Turn]:
    """Each turn has the key of the one before, so a chain with a missing or foreign turn is `Unreadable`."""
    turns = []
    for sealed in newest_first:
        turn: Turn = unseal(key, "turn", sealed)
        turns.append(turn)
        if turn["parent_key"] is None:
            return turns[::-1]
        key = bytes.fromhex(turn["parent_key"])
    raise Unreadable
