"""One gateway's part in the usage totals."""

import asyncio
import logging
import time
from contextlib import suppress

from kvgrid.gateway.metrics import GatewayMetrics
from kvgrid.gateway.request_record import RequestRecord
from kvgrid.gateway.usage.ledger import Ledger
from kvgrid.gateway.usage.ledger_store import LedgerStore
from kvgrid.gateway.usage.log_line import log_request
from kvgrid.relay.client import SETTLE_S
from kvgrid_cache.tasks import Background, Signal

_SAVE_INTERVAL_S = 1.0
_PAUSE_PER_READ = 10
"""After a read, the next waits this many times as long. So polling takes a bounded share of the gateway's time."""
_MAX_PAUSE_S = 1.0
logger = logging.getLogger("ray.serve")


class UsageBook:
    """Logs and counts each finished request, saves the counts, and reads those of all gateways.

    All of it runs on the gateway's event loop. No request waits for the store.
    """

    def __init__(self, store: LedgerStore, gateway: str, metrics: GatewayMetrics) -> None:
        """`gateway` is the name of this gateway's actor."""
        self._store = store
        self._gateway = gateway
        self._metrics = metrics
        self._ledger = Ledger(since=time.time())
        self._unsaved = True
        self._saving = asyncio.Lock()
        self._unfinished = 0
        self._finished = Signal()
        self._next_read: asyncio.Task[Ledger | ConnectionError] | None = None
        self._reading = asyncio.Lock()
        self._read_allowed_at = 0.0
        self._background = Background()
        self.last_total = Ledger(since=self._ledger.since)
        """What `total` last returned."""

    def start(self) -> None:
        self._background.spawn(self._keep_saving())
        self._background.spawn(self._archive_ended())

    def follow(self, record: RequestRecord) -> None:
        """Accounts for a request when it finishes."""
        self._unfinished += 1
        record.on_finished(self._account)

    async def total(self) -> Ledger:
        """The saved usage of all gateways, with all that this one has counted. The caller must not change it.

        Only what is saved is shown, so that no total falls from one call to the next, whichever gateway answers.
        Callers that come together share one read. Raises ConnectionError if the store does not answer.
        """
        if self._next_read is None:
            self._next_read = self._background.spawn(self._read())
        total = await asyncio.shield(self._next_read)
        if isinstance(total, ConnectionError):
            raise ConnectionError(str(total))
        return total

    async def close(self) -> None:
        """Waits for the usage of cancelled requests, saves the counts, and waits until Ray has exported them."""
        with suppress(TimeoutError):
            async with asyncio.timeout(SETTLE_S):
                while self._unfinished:
                    await self._finished.wait()
        await self._background.close()
        try:
            await self._save()
        except ConnectionError as error:
            logger.warning("The last usage of this gateway is lost: %s", error)
        await self._metrics.wait_for_export()

    def _account(self, record: RequestRecord) -> None:
        self._unfinished -= 1
        self._finished.fire()
        usage = record.usage
        if usage is not None and record.tenant is not None and record.model is not None:
            self._ledger.count(record.tenant, record.model, usage)
            self._unsaved = True
            self._metrics.used(record.tenant, record.model, usage)
        if record.rate_limited and record.tenant is not None:
            self._metrics.rate_limited(record.tenant)
        log_request(record)

    async def _save(self) -> None:
        async with self._saving:
            if not self._unsaved:
                return
            self._unsaved = False
            try:
                await self._store.save(self._gateway, self._ledger)
            except BaseException:
                self._unsaved = True
                raise

    async def _keep_saving(self) -> None:
        failing = False
        while True:
            try:
                await self._save()
                failing = False
            except ConnectionError as error:
                if not failing:
                    logger.warning("Usage is counted, but cannot be saved yet: %s", error)
                failing = True
            await asyncio.sleep(_SAVE_INTERVAL_S)

    async def _archive_ended(self) -> None:
        with suppress(ConnectionError):  # the next gateway that starts will do it
            await self._store.archive_ended()

    async def _read(self) -> Ledger | ConnectionError:
        """Returns the error in place of raising it, because the task would log it as its own failure."""
        async with self._reading:
            await asyncio.sleep(self._read_allowed_at - time.monotonic())
            self._next_read = None  # this read could miss the requests of a caller who comes later
            began_cpu_s = time.thread_time()
            try:
                await self._save()
                self.last_total = await self._store.total()
            except ConnectionError as error:
                return error
            pause_s = min(_MAX_PAUSE_S, _PAUSE_PER_READ * (time.thread_time() - began_cpu_s))
            self._read_allowed_at = time.monotonic() + pause_s
            return self.last_total
