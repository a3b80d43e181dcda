"""Checks the Redis that would hold the index. It repeats no error's text, which can quote the URL."""

import os
import re
import shutil
import socket
import ssl
from typing import Any
from urllib.parse import urlsplit

from redis import Redis, exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvgrid.tools.doctor.findings import Finding, failure, ok, warning

TIMEOUT_S = 3.0
_OLDEST = (6, 2)
_NEEDED = "Redis 6.2 or later, as a single primary"


def check_redis(url: str | None) -> Finding:
    if url is None:
        if server := shutil.which("redis-server"):
            return ok("redis", f"No URL is set, so `kvgrid up` starts {server}.")
        message = "No URL is set and redis-server is not on PATH, so the cache is limited to one node."
        return warning("redis", message, "Install redis-server, or set redis_url (--redis-url).")
    name = _name(url)
    try:
        info = _info(url)
    except exceptions.AuthenticationError:
        fix = "Correct them in redis_url, as in redis://USER:PASSWORD@HOST, with punctuation percent-encoded."
        return failure("redis", f"{name} wants another user or password.", fix)
    except exceptions.NoPermissionError:
        fix = f"Allow this user PING and INFO, or see for yourself that it is {_NEEDED}."
        return warning("redis", f"{name} answers, but does not tell this user its version.", fix)
    except (exceptions.ResponseError, exceptions.InvalidResponse):
        fix = f"Check the port and the database number in redis_url. It must name {_NEEDED}."
        return failure("redis", f"{name} refused a command, or is not Redis.", fix)
    except (exceptions.RedisError, OSError) as error:
        fix = "Start it, or correct redis_url (--redis-url). Every node must be able to reach it."
        return failure("redis", f"{name} cannot be reached: {_reason(error)}.", fix)
    except (TypeError, ValueError):
        return failure("redis", "redis_url has an option that the client does not take.", "Check what follows its `?`.")
    found, mode = str(info.get("redis_version", 0)), info.get("redis_mode", info.get("server_mode", "standalone"))
    if tuple(map(int, re.findall(r"\d+", found))) < _OLDEST:
        return failure("redis", f"{name} is version {found}.", f"Use {_NEEDED}.")
    if mode != "standalone":
        return failure("redis", f"{name} runs in {mode} mode.", f"Use {_NEEDED}.")
    if info.get("role") == "slave":
        return failure("redis", f"{name} is a replica.", "Name its primary in redis_url.")
    return ok("redis", f"{name} is version {found}.")


def _info(url: str) -> dict[str, Any]:
    client: Any = Redis.from_url(
        url, protocol=2, socket_timeout=TIMEOUT_S, socket_connect_timeout=TIMEOUT_S, retry=Retry(NoBackoff(), 0)
    )
    with client:
        client.ping()
        return dict(client.info())


def _name(url: str) -> str:
    parts = urlsplit(url)
    if "@" in parts.path + parts.query + parts.fragment:  # an unescaped password has spilled into the other parts
        return "Redis"
    return f"Redis at {parts.path if parts.scheme == 'unix' else parts.netloc.rpartition('@')[2]}"


def _reason(error: BaseException) -> str:
    cause = error.__context__ or error
    if isinstance(error, exceptions.TimeoutError):
        return f"no answer within {TIMEOUT_S:g} s"
    if isinstance(cause, ssl.SSLError):
        return f"TLS failed ({cause.reason})"
    if isinstance(cause, socket.gaierror):
        return "its host name is unknown"
    return os.strerror(cause.errno) if isinstance(cause, OSError) and cause.errno else "the connection failed"
