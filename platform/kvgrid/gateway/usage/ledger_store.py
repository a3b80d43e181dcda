"""Keeps the gateways' ledgers in Ray's key-value store, which outlives gateways, the supervisor and kvgrid's Redis.

Each gateway writes only its own key, and always its whole ledger. So a write that is repeated counts nothing twice,
and one that is lost is made up by the next. The ledgers of gateways that have ended are moved into one archive.
"""

import time
from typing import NamedTuple, Protocol
from urllib.parse import quote

import msgspec

from kvgrid.gateway.usage.ledger import Ledger

_READ_TRIES = 20
_ARCHIVED_NAMES = 1000
"""An archive names this many of the last gateways that it includes. Their own keys are deleted long before."""


class Cluster(Protocol):
    """What the store needs of Ray. Each call raises ConnectionError if Ray's head does not answer in time."""

    async def put(self, key: str, value: bytes, overwrite: bool) -> None:
        """Without `overwrite`, a key that exists keeps its value."""

    async def get(self, keys: list[str]) -> dict[str, bytes]:
        """A key that does not exist is left out."""

    async def keys(self, prefix: str) -> list[str]: ...

    async def delete(self, key: str) -> None: ...

    async def actor_names(self) -> set[str]:
        """Of the actors that have not ended."""


class _Archive(msgspec.Struct, array_like=True):
    """The sum of the ledgers of gateways that have ended. It is never changed, but replaced under the next number."""

    number: int
    total: Ledger
    gateways: list[str]


class _Contents(NamedTuple):
    """The store at one moment."""

    archive: _Archive
    ledgers: dict[str, Ledger]
    """Those that the archive does not include, by gateway."""
    superseded: list[str]
    """The keys of older archives, and of ledgers that the archive includes."""


class LedgerStore:
    """One application's ledgers. Every method raises ConnectionError if Ray's head does not answer."""

    def __init__(self, cluster: Cluster, app: str) -> None:
        self._cluster = cluster
        self._prefix = f"usage/{quote(app, safe='')}/"
        self._gateway_prefix = f"{self._prefix}gateway/"
        self._archive_prefix = f"{self._prefix}archive/"

    async def save(self, gateway: str, ledger: Ledger) -> None:
        """`gateway` is the name of its actor."""
        await self._cluster.put(self._gateway_prefix + gateway, msgspec.msgpack.encode(ledger), overwrite=True)

    async def total(self) -> Ledger:
        """The sum over all gateways that the application has had."""
        contents = await self._read()
        total = contents.archive.total
        for ledger in contents.ledgers.values():
            total.add(ledger)
        return total

    async def archive_ended(self) -> None:
        """Keeps the number of keys bounded. Several gateways may run it at once, and each may die at any point."""
        # In this order, a gateway that has just started is not taken for ended, and an ended one's ledger is its last.
        keys = await self._cluster.keys(self._gateway_prefix)
        ended = {key.removeprefix(self._gateway_prefix) for key in keys} - await self._cluster.actor_names()
        contents = await self._read()

        archive = contents.archive
        gateways = sorted(ended & contents.ledgers.keys())[: _ARCHIVED_NAMES // 2]
        if gateways:
            for gateway in gateways:
                archive.total.add(contents.ledgers[gateway])
            successor = _Archive(archive.number + 1, archive.total, (archive.gateways + gateways)[-_ARCHIVED_NAMES:])
            await self._cluster.put(self._archive_key(successor), msgspec.msgpack.encode(successor), overwrite=False)
            contents = await self._read()  # another gateway's archive may have been first
        for key in contents.superseded:
            await self._cluster.delete(key)

    def _archive_key(self, archive: _Archive) -> str:
        return f"{self._archive_prefix}{archive.number:012}"

    async def _read(self) -> _Contents:
        values = await self._read_values()
        archive_keys = sorted(key for key in values if key.startswith(self._archive_prefix))
        archive = _Archive(0, Ledger(time.time()), [])
        if archive_keys:
            archive = msgspec.msgpack.decode(values[archive_keys.pop()], type=_Archive)
        contents = _Contents(archive, {}, archive_keys)
        for key, value in values.items():
            if not key.startswith(self._gateway_prefix):
                continue
            gateway = key.removeprefix(self._gateway_prefix)
            if gateway in archive.gateways:
                contents.superseded.append(key)
            else:
                contents.ledgers[gateway] = msgspec.msgpack.decode(value, type=Ledger)
        return contents

    async def _read_values(self) -> dict[str, bytes]:
        """A key that is gone once it has been listed has moved into an archive, which the list may lack."""
        for _ in range(_READ_TRIES):
            keys = await self._cluster.keys(self._prefix)
            values = await self._cluster.get(keys)
            if len(values) == len(keys):
                return values
        raise ConnectionError("the usage totals are being archived")
