"""Reads the bodies of requests, and bounds the time and the memory that unfinished ones take."""

import asyncio
import io
import tempfile
from collections import defaultdict
from contextlib import suppress
from http import HTTPStatus
from typing import IO

from starlette.requests import ClientDisconnect, Request

from kvgrid import units
from kvgrid.cluster.serve_proxy import PYTHON_PROXY_LOSES_BODIES
from kvgrid.config.settings import Limits
from kvgrid.gateway.errors import Refusal

_MAX_STALL_S = 20.0
_MIN_BYTES_PER_S = 4096
"""A body may fall behind this rate by `_MAX_STALL_S`. Being ahead earns no credit."""
_MAX_MEMORY_BYTES = 64 << 20
"""While a tenant's unfinished bodies exceed this, those that grow move to temporary files."""
_MIN_FILE_BYTES = 64 << 10
"""A shorter body stays in memory, where it costs about as much as its connection does."""
_CLOSE = {"connection": "close"}


class _Upload:
    """A body that is arriving."""

    def __init__(self, deadline: asyncio.Timeout) -> None:
        self.deadline = deadline
        self.size = 0
        self.is_dropped = False
        self._content: IO[bytes] = io.BytesIO()

    def add(self, piece: bytes) -> None:
        self._content.write(piece)
        self.size += len(piece)

    def move_to_file(self) -> None:
        """The file has no name, and goes when it is closed."""
        if isinstance(self._content, io.BytesIO):
            received = self._content.getvalue()
            self._content = tempfile.TemporaryFile()  # noqa: SIM115
            self._content.write(received)

    def content(self) -> bytes:
        if isinstance(self._content, io.BytesIO):
            return self._content.getvalue()  # it makes no copy
        self._content.seek(0)
        return self._content.read(self.size)

    def close(self) -> None:
        with suppress(OSError):  # on a full drive, the file cannot write what it has buffered
            self._content.close()

    def drop(self) -> None:
        """Ends the task that reads it."""
        self.is_dropped = True
        if not self.deadline.expired():
            self.deadline.reschedule(0)


class _Pool:
    """One tenant's unfinished bodies."""

    def __init__(self) -> None:
        self._sizes: dict[_Upload, int] = {}
        """The upload that has been silent the longest comes first."""
        self._bytes = 0

    def renew(self, upload: _Upload, limits: Limits) -> None:
        """Notes that `upload` has made progress, and drops those that leave it no room."""
        self.remove(upload)
        while self._sizes and not self._has_room(upload, limits):
            stalest = next(iter(self._sizes))
            self.remove(stalest)
            stalest.drop()
        self._sizes[upload] = upload.size
        self._bytes += upload.size
        if self._bytes > _MAX_MEMORY_BYTES and upload.size > _MIN_FILE_BYTES:
            upload.move_to_file()

    def remove(self, upload: _Upload) -> None:
        self._bytes -= self._sizes.pop(upload, 0)

    def _has_room(self, upload: _Upload, limits: Limits) -> bool:
        return len(self._sizes) < limits.queued_requests and self._bytes + upload.size <= limits.queued_bytes


class Uploads:
    """When a tenant's unfinished bodies fill their room, the stalest gives way. So none can keep another out.

    It cannot make an upload wait for room, since Serve reads and buffers a body whether or not the gateway does.
    """

    def __init__(self) -> None:
        self._pools = defaultdict[str, _Pool](_Pool)

    async def read(self, request: Request, tenant: str, limits: Limits) -> bytes:
        """Raises `Refusal` as soon as it is known that the body is too large or too slow."""
        header = request.headers.get("content-length", "")
        declared_bytes = int(header) if header.isdecimal() else 0
        if declared_bytes > limits.body:
            raise _too_large(limits)
        upload = _Upload(asyncio.timeout(_MAX_STALL_S))
        pool = self._pools[tenant]
        try:
            async with upload.deadline:
                await _receive(request, upload, pool, declared_bytes, limits)
            content = upload.content()
        except TimeoutError:
            raise _no_room() if upload.is_dropped else _too_slow() from None
        except ClientDisconnect:
            raise Refusal(HTTPStatus.BAD_REQUEST, "The body ends early.") from None
        except OSError as error:
            message = f"This gateway cannot write your upload to its temporary folder: {error.strerror}. Try again."
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message, _CLOSE) from None
        finally:
            pool.remove(upload)
            upload.close()
        if not content and request.headers.get("upgrade", "").lower() == "h2c":
            raise Refusal(HTTPStatus.BAD_REQUEST, f"The body is empty. {PYTHON_PROXY_LOSES_BODIES}")
        return content


async def _receive(request: Request, upload: _Upload, pool: _Pool, declared_bytes: int, limits: Limits) -> None:
    loop = asyncio.get_running_loop()
    due = loop.time() + _MAX_STALL_S
    pool.renew(upload, limits)
    async for piece in request.stream():
        if upload.is_dropped:
            raise _no_room()
        upload.add(piece)
        if upload.size > limits.body:
            raise _too_large(limits)
        if not piece or upload.size == declared_bytes:  # it is complete
            return
        due = min(due + len(piece) / _MIN_BYTES_PER_S, loop.time() + _MAX_STALL_S)
        upload.deadline.reschedule(due)
        pool.renew(upload, limits)


def _too_large(limits: Limits) -> Refusal:
    return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The body exceeds limits.body, {units.size(limits.body)}.")


def _too_slow() -> Refusal:
    message = f"The body fell {_MAX_STALL_S:g} s behind the slowest rate allowed, {_MIN_BYTES_PER_S:,} bytes a second."
    return Refusal(HTTPStatus.REQUEST_TIMEOUT, message, _CLOSE)


def _no_room() -> Refusal:
    message = (
        "Your unfinished uploads exceed limits.queued_requests or limits.queued_bytes, "
        "and this one had been silent the longest. Try again."
    )
    return Refusal(HTTPStatus.TOO_MANY_REQUESTS, message, _CLOSE)
