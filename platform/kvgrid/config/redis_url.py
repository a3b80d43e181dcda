"""The address of Redis, as the config or the environment gives it."""

REDIS_URL_VARIABLE = "KVGRID_REDIS_URL"


def check_redis_url(url: str) -> str:
    from kvgrid_cache.index.redis_url import parse_redis_url  # only a config with a Redis pays for importing its client

    parse_redis_url(url)
    return url
