"""Stand-ins for the tests of usage."""

import asyncio
from types import SimpleNamespace

from kvgrid.gateway.request_record import RequestRecord


class FakeHead:
    """Ray's head in memory. With `rng`, other tasks run for a random while before and after each call."""

    def __init__(self, rng=None):
        self.values = {}
        self.actors = set()
        self.calls = 0
        self.failure = None
        """Calls are "refused", or they take effect with their "answer lost"."""
        self._rng = rng

    async def put(self, key, value, overwrite):
        await self._call(lambda: (self.values.__setitem__ if overwrite else self.values.setdefault)(key, value))

    async def get(self, keys):
        return await self._call(lambda: {key: self.values[key] for key in keys if key in self.values})

    async def keys(self, prefix):
        return await self._call(lambda: [key for key in self.values if key.startswith(prefix)])

    async def delete(self, key):
        await self._call(lambda: self.values.pop(key, None))

    async def actor_names(self):
        return await self._call(lambda: set(self.actors))

    async def _call(self, effect):
        self.calls += 1
        await self._delay()
        result = None if self.failure == "refused" else effect()
        if self.failure:
            raise ConnectionError("the head is away")
        await self._delay()
        return result

    async def _delay(self):
        for _ in range(self._rng.choice([1, 1, 1, 2, 12]) if self._rng else 1):
            await asyncio.sleep(0)


def finished_request(book, usage, tenant="acme"):
    record = RequestRecord("id", "POST")
    book.follow(record)
    record.tenant = tenant
    reply = SimpleNamespace(usage=usage, complete=True, cancelled=False, first_token_at=None)
    reply.when_settled = lambda callback: callback()
    record.sent_to("m", "replica", reply)
    record.status = 200
    record.end()
