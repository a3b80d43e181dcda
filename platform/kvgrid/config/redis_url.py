"""The address of Redis, as the config or the environment gives it."""

from urllib.parse import urlsplit

REDIS_URL_VARIABLE = "KVGRID_REDIS_URL"


def check_redis_url(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:  # its message would quote the password
        raise ValueError("is not a URL; percent-encode its password") from None
    if parts.scheme not in ("redis", "rediss", "unix"):
        raise ValueError("must start with redis://, rediss:// or unix://")
    try:
        _ = parts.port  # the port is parsed only when it is read
    except ValueError:
        raise ValueError("has a port that is not a number from 0 to 65535") from None
    return url
