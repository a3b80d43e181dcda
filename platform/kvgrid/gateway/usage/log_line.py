"""The line that a gateway logs for each request. docs/logs.md describes it."""

import contextvars
import json
import logging
from http import HTTPStatus

from kvgrid.gateway.request_record import RequestRecord
from kvgrid.relay.channel import Usage

_POLLED_ROUTES = ("/health", "/cache/status")
"""Probes and the live page ask these every few seconds, so only their failures are logged."""
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_NO_USAGE = Usage()
logger = logging.getLogger("ray.serve")


def log_request(record: RequestRecord) -> None:
    """Writes to the gateway's log file, and not to the terminal of whoever deployed it."""
    if record.route in _POLLED_ROUTES and record.status == HTTPStatus.OK:
        return
    line = json.dumps(_members(record), separators=(",", ":"))
    # In a request's context, Serve would put that request's id before the line, as the client has sent it.
    contextvars.Context().run(logger.info, "%s", line, extra={"log_to_stderr": False})


def _members(record: RequestRecord) -> dict[str, object]:
    def since_arrival(moment: float | None) -> float | None:
        return None if moment is None else round(moment - record.arrived_at, 4)

    usage = record.usage or _NO_USAGE
    return {
        "event": "request",
        "request_id": record.id,
        "at": round(record.arrived_wall_time, 3),
        "method": record.method if record.method in _METHODS else None,
        "route": record.route,
        "tenant": record.tenant,
        "model": record.model,
        "replica": record.replica,
        "tries": record.tries,
        "status": record.status,
        "outcome": _outcome(record),
        "sent_s": since_arrival(record.sent_at),
        "ttft_s": since_arrival(record.first_token_at),
        "total_s": since_arrival(record.ended_at),
        "counted": record.usage is not None,
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
        "cached": usage.cached,
        "missed": usage.missed,
    }


def _outcome(record: RequestRecord) -> str:
    if record.cancelled:
        return "cancelled"
    if record.rate_limited:
        return "rate_limited"
    if record.broke_off or record.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return "failed"
    return "refused" if record.status >= HTTPStatus.BAD_REQUEST else "completed"
