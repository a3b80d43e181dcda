"""What a `redis_url` means. No message here quotes the URL, since it may hold a password."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import SplitResult, parse_qsl, unquote, urlencode, urlsplit

from redis import RedisError
from redis.asyncio.connection import Connection, parse_url

_SCHEMES = ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel")
_REDIS_PORT = 6379
_SENTINEL_PORT = 26379
_REPLY_OPTIONS = ("protocol", "decode_responses", "legacy_responses", "encoding", "encoding_errors")
"""They only choose the form in which a Python program gets its replies. kvgrid needs RESP2 and bytes."""
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
_CONNECTION_OPTIONS = re.compile(
    r"db|username|password|host|port|path|client_name|lib_name|lib_version|max_connections|health_check_interval"
    r"|retry_on_(timeout|error)|socket_(timeout|connect_timeout|keepalive|read_size)|ssl_\w+"
)
_UNESCAPED = "is not a URL; percent-encode its password"

Options = dict[str, Any]
"""Keyword arguments of redis-py's connection pool."""


class Server(NamedTuple):
    """Where a Redis or a sentinel listens."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class RedisUrl:
    """A server's address, or the sentinels that know it, and how to connect."""

    name: str
    """Names the server in messages."""
    options: Options = field(repr=False)
    sentinel_options: Options = field(repr=False)
    sentinels: list[Server]
    service: str
    """The sentinels' name for the primary."""
    overridden: list[str]
    """The URL's options about the form of replies, which kvgrid sets itself."""
    has_unused_path: bool
    """The path is not a database's number. redis-py ignores it, so release f25a8d7 took such a URL."""

    def without_passwords(self, text: str) -> str:
        """A server that does not know AUTH quotes its arguments."""
        for options in (self.options, self.sentinel_options):
            if password := options.get("password"):
                text = text.replace(password, "***")
        return text


def parse_redis_url(url: str) -> RedisUrl:
    """Raises ValueError, with a text that can follow the setting's name."""
    parts = _split(url)
    query = dict(reversed(parse_qsl(parts.query)))  # as in redis-py, an option's first value counts
    scheme, _, has_sentinels = parts.scheme.partition("+")
    own_options = (*_REPLY_OPTIONS, *_SENTINEL_OPTIONS) if has_sentinels else _REPLY_OPTIONS
    passed_on = {name: value for name, value in query.items() if name not in own_options}
    for name, value in passed_on.items():
        if not _CONNECTION_OPTIONS.fullmatch(name):
            may_be_password = "@" in parts.query or not re.fullmatch(r"[A-Za-z_]+", name)
            raise ValueError("has an unknown option" if may_be_password else f"has the unknown option {name!r}")
        _check_option(scheme, name, value)

    login, at, hosts = parts.netloc.rpartition("@")
    path = parts.path
    service = ""
    sentinels = []
    if has_sentinels:
        service, slash, database = path.removeprefix("/").partition("/")
        service = unquote(service)
        if not service or not all(hosts.split(",")):
            raise ValueError(f"must name the sentinels and their primary, as in {parts.scheme}://HOST,HOST/mymaster")
        sentinels = [_server(host, _SENTINEL_PORT) for host in hosts.split(",")]
        name = f"Redis {service} behind the sentinels at {', '.join(map(str, sentinels))}"
        hosts = ""
        path = slash + database
    elif scheme == "unix":
        name = "Redis" if "@" in path else f"Redis at {path}"
    else:
        name = f"Redis at {_server(hosts, _REDIS_PORT)}"
    has_unused_path = scheme != "unix" and not re.fullmatch(r"[/\d]*", unquote(path))
    if has_unused_path and has_sentinels:
        raise ValueError("has a database that is not a number")

    options: Options = {**parse_url(f"{scheme}://{login}{at}{hosts}{path}?{urlencode(passed_on)}"), "protocol": 2}
    sentinel_options = options | {
        "db": 0,
        "username": query.get("sentinel_username"),
        "password": query.get("sentinel_password"),
    }
    overridden = [name for name in _REPLY_OPTIONS if name in query and (name, query[name]) != ("protocol", "2")]
    return RedisUrl(name, options, sentinel_options, sentinels, service, overridden, has_unused_path)


def _split(url: str) -> SplitResult:
    if "+sentinel://" in url:  # `urlsplit` refuses a list of hosts that has an IPv6 address
        url = re.sub(r"\[([\da-fA-F:.]+)\]", r"%5B\1%5D", url)
    try:
        parts = urlsplit(url)
    except ValueError:
        raise ValueError(_UNESCAPED) from None
    if parts.scheme not in _SCHEMES:
        raise ValueError("must start with redis://, rediss://, unix://, redis+sentinel:// or rediss+sentinel://")
    names = "".join(option.partition("=")[0] for option in parts.query.split("&"))
    if "@" in parts.fragment + names or ("@" in parts.path and parts.scheme != "unix"):
        raise ValueError(_UNESCAPED)  # a part of the password would pass for the address
    return parts


def _server(host_and_port: str, default_port: int) -> Server:
    if "," in host_and_port:
        raise ValueError("has several hosts, which needs redis+sentinel://; Redis Cluster is not supported")
    try:
        parts = urlsplit("//" + unquote(host_and_port))
        return Server(parts.hostname or "localhost", parts.port or default_port)
    except ValueError:
        raise ValueError("has a port that is not a number from 0 to 65535") from None


def _check_option(scheme: str, name: str, value: str) -> None:
    """Asks redis-py, which would otherwise object only at the first command."""
    try:
        options: Options = dict(parse_url(f"{scheme}://?{urlencode({name: value})}"))
        max_connections = options.pop("max_connections", 1)
        options.pop("connection_class", Connection)(**options)
    except TypeError:
        raise ValueError(f"has the option {name!r}, which a {scheme}:// connection does not take") from None
    except (ValueError, RedisError):
        raise ValueError(f"has a wrong value for {name}") from None
    if max_connections < 0:
        raise ValueError(f"has a wrong value for {name}")
