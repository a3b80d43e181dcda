"""Reads the bodies of requests, and bounds the time and the memory that unfinished ones take."""

import asyncio
import io
from collections import defaultdict
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request

from kvgrid import units
from kvgrid.cluster.serve_proxy import PYTHON_PROXY_LOSES_BODIES
from kvgrid.config.settings import Limits
from kvgrid.gateway.errors import Refusal

_MAX_STALL_S = 20.0
_MIN_BYTES_PER_S = 4096
"""A body may fall behind this rate by `_MAX_STALL_S`. Being ahead earns no credit."""
_LONG_BODY_BYTES = 8 << 20
"""A chat of a million tokens is shorter."""
_SHORT_BODIES_SHARE = 4
_LONG_BODIES_SHARE = 16
"""A tenant's unfinished bodies of each kind may take one part in so many of `limits.queued_bytes`."""
_CLOSE = {"connection": "close"}


class _Upload:
    """A body that is arriving."""

    def __init__(self, deadline: asyncio.Timeout) -> None:
        self.deadline = deadline
        self.content = io.BytesIO()
        self.is_dropped = False

    def drop(self) -> None:
        """Ends the task that reads it."""
        self.is_dropped = True
        if not self.deadline.expired():
            self.deadline.reschedule(0)


class _Pool:
    """One tenant's unfinished bodies of one kind."""

    def __init__(self) -> None:
        self._sizes: dict[_Upload, int] = {}
        """The upload that has been silent the longest comes first."""
        self._bytes = 0

    def renew(self, upload: _Upload, max_uploads: int, max_bytes: int) -> None:
        """Notes that `upload` has made progress, and drops those that leave it no room."""
        self.remove(upload)
        size = upload.content.tell()
        while self._sizes and (len(self._sizes) >= max_uploads or self._bytes + size > max_bytes):
            stalest = next(iter(self._sizes))
            self.remove(stalest)
            stalest.drop()
        self._sizes[upload] = size
        self._bytes += size

    def remove(self, upload: _Upload) -> None:
        self._bytes -= self._sizes.pop(upload, 0)


class Uploads:
    """When a tenant's unfinished bodies fill their room, the stalest gives way. So none can keep another out.

    It cannot make an upload wait for room, since Serve reads and buffers a body whether or not the gateway does.
    """

    def __init__(self) -> None:
        self._short = defaultdict[str, _Pool](_Pool)
        self._long = defaultdict[str, _Pool](_Pool)

    async def read(self, request: Request, tenant: str, limits: Limits) -> bytes:
        """Raises `Refusal` as soon as it is known that the body is too large or too slow."""
        header = request.headers.get("content-length", "")
        declared_bytes = int(header) if header.isdecimal() else 0
        if declared_bytes > limits.body:
            raise _too_large(limits)
        upload = _Upload(asyncio.timeout(_MAX_STALL_S))
        try:
            async with upload.deadline:
                await self._receive(request, upload, tenant, declared_bytes, limits)
            content = upload.content.getvalue()
        except TimeoutError:
            raise _no_room() if upload.is_dropped else _too_slow() from None
        except ClientDisconnect:
            raise Refusal(HTTPStatus.BAD_REQUEST, "The body ends early.") from None
        finally:
            self._short[tenant].remove(upload)
            self._long[tenant].remove(upload)
            upload.content.close()
        if not content and request.headers.get("upgrade", "").lower() == "h2c":
            raise Refusal(HTTPStatus.BAD_REQUEST, f"The body is empty. {PYTHON_PROXY_LOSES_BODIES}")
        return content

    async def _receive(
        self, request: Request, upload: _Upload, tenant: str, declared_bytes: int, limits: Limits
    ) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time() + _MAX_STALL_S
        self._renew(upload, tenant, declared_bytes, limits)
        async for piece in request.stream():
            if upload.is_dropped:
                raise _no_room()
            upload.content.write(piece)
            size = upload.content.tell()
            if size > limits.body:
                raise _too_large(limits)
            if not piece or size == declared_bytes:  # it is complete
                return
            due = min(due + len(piece) / _MIN_BYTES_PER_S, loop.time() + _MAX_STALL_S)
            upload.deadline.reschedule(due)
            self._renew(upload, tenant, declared_bytes, limits)

    def _renew(self, upload: _Upload, tenant: str, declared_bytes: int, limits: Limits) -> None:
        if max(upload.content.tell(), declared_bytes) > _LONG_BODY_BYTES:
            self._short[tenant].remove(upload)
            self._long[tenant].renew(upload, limits.queued_requests, limits.queued_bytes // _LONG_BODIES_SHARE)
        else:
            self._short[tenant].renew(upload, limits.queued_requests, limits.queued_bytes // _SHORT_BODIES_SHARE)


def _too_large(limits: Limits) -> Refusal:
    return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The body exceeds limits.body, {units.size(limits.body)}.")


def _too_slow() -> Refusal:
    message = f"The body fell {_MAX_STALL_S:g} s behind the slowest rate allowed, {_MIN_BYTES_PER_S:,} bytes a second."
    return Refusal(HTTPStatus.REQUEST_TIMEOUT, message, _CLOSE)


def _no_room() -> Refusal:
    message = (
        "Your unfinished uploads exceed limits.queued_requests or their share of limits.queued_bytes, "
        "and this one had been silent the longest. Try again."
    )
    return Refusal(HTTPStatus.TOO_MANY_REQUESTS, message, _CLOSE)
