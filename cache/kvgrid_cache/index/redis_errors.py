"""Says why a call to Redis failed, in words that may go to a log, a status page or a client."""

import os
import re
import socket
import ssl

from redis import exceptions

from kvgrid_cache.index.redis_url import RedisUrl

_MAX_REPLY_CHARS = 200
_NOT_CLUSTER = "runs in cluster mode, which kvgrid does not support"


def is_from_replica(error: BaseException) -> bool:
    """Whether the server is not the primary, or not any more. It has then changed nothing."""
    if isinstance(error, exceptions.ReadOnlyError):
        return True
    pattern = r"READONLY|UNBLOCKED|MASTERDOWN|Link with MASTER is down"  # in a script or a transaction, only the text
    return isinstance(error, exceptions.RedisError) and re.search(pattern, _reply(error)) is not None


def describe(error: BaseException, url: RedisUrl) -> str:
    """The rest of a sentence that begins with the server's name. It has no password, and no argument of a command."""
    if isinstance(error, exceptions.AuthenticationError):
        return "wants another user or password"
    if is_from_replica(error):
        return "is a read-only replica"
    if isinstance(error, exceptions.ClusterError | exceptions.AskError | exceptions.ClusterCrossSlotError):
        return _NOT_CLUSTER
    if isinstance(error, exceptions.ResponseError):
        reply = url.without_passwords(_reply(error))[:_MAX_REPLY_CHARS].rstrip(". ")
        return _NOT_CLUSTER if re.search(r"cluster mode|same slot", reply) else f"refuses: {reply}"
    if isinstance(error, exceptions.InvalidResponse):
        return "does not answer as Redis does"
    if isinstance(error, exceptions.BusyLoadingError):
        return "is still loading its data"
    return f"does not answer ({_network_fault(error)})"


def _reply(error: BaseException) -> str:
    """The server's own words. redis-py puts the failed command before them, and Redis its arguments after them."""
    reply = str(error).rpartition("of pipeline caused error: ")[2]
    return re.split(r", with args beginning| script: ", reply)[0]


def _network_fault(error: BaseException) -> str:
    cause = error.__context__ or error
    if isinstance(error, TimeoutError | exceptions.TimeoutError):
        return "timed out"
    if isinstance(cause, ssl.SSLError):
        return f"TLS failed: {cause.reason}"
    if isinstance(cause, socket.gaierror):
        return "its host name is unknown"
    if isinstance(cause, OSError) and cause.errno:
        return os.strerror(cause.errno)
    if "max number of clients" in str(error):
        return "it has too many clients"
    return "the connection failed"
