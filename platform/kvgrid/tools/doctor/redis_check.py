"""Checks the Redis that would hold the index. It never prints an error's text, which can quote the password."""

import os
import re
import shutil
import socket
import ssl
from urllib.parse import urlsplit

from redis import Redis, exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvgrid.tools.doctor.findings import Finding, failure, ok, warning
from kvgrid_cache.types.json import JsonObject

TIMEOUT_S = 3.0
_MIN_VERSION = (6, 2)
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
    return _judge_server(name, info)


def _judge_server(name: str, info: JsonObject) -> Finding:
    version = str(info.get("redis_version", 0))
    version_numbers = tuple(int(part) for part in re.findall(r"\d+", version))
    if version_numbers < _MIN_VERSION:
        return failure("redis", f"{name} is version {version}.", f"Use {_NEEDED}.")
    mode = info.get("redis_mode", info.get("server_mode", "standalone"))
    if mode != "standalone":
        return failure("redis", f"{name} runs in {mode} mode.", f"Use {_NEEDED}.")
    if info.get("role") == "slave":
        return failure("redis", f"{name} is a replica.", "Name its primary in redis_url.")
    return ok("redis", f"{name} is version {version}.")


def _info(url: str) -> JsonObject:
    """The answer to INFO, whose members depend on the server."""
    client = Redis.from_url(
        url, protocol=2, socket_timeout=TIMEOUT_S, socket_connect_timeout=TIMEOUT_S, retry=Retry(NoBackoff(), 0)
    )
    with client:
        client.ping()
        return dict(client.info())


def _name(url: str) -> str:
    """Names the server without its user and password."""
    parts = urlsplit(url)
    if "@" in parts.path + parts.query + parts.fragment:  # an unescaped password has spilled into the other parts
        return "Redis"
    if parts.scheme == "unix":
        return f"Redis at {parts.path}"
    _, _, host_and_port = parts.netloc.rpartition("@")
    return f"Redis at {host_and_port}"


def _reason(error: BaseException) -> str:
    cause = error.__context__ or error
    if isinstance(error, exceptions.TimeoutError):
        return f"no answer within {TIMEOUT_S:g} s"
    if isinstance(cause, ssl.SSLError):
        return f"TLS failed ({cause.reason})"
    if isinstance(cause, socket.gaierror):
        return "its host name is unknown"
    if isinstance(cause, OSError) and cause.errno:
        return os.strerror(cause.errno)
    return "the connection failed"
