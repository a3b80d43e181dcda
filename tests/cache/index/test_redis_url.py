from unittest.mock import AsyncMock

import pytest
from redis.asyncio.connection import parse_url

from kvgrid_cache.index.address import IndexAddress
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.index.redis_url import parse_redis_url
from tests.cache.index.holders import KEYS, Holder, shown
from tests.support import RedisServer


def test_a_sentinel_url_has_a_login_for_each_kind_of_server():
    hosts = "a,b:1,[::1]:2,[::2]"
    url = parse_redis_url(f"rediss+sentinel://u:p%40,s@{hosts}/my%20main/3?sentinel_password=s%26&ssl_ca_certs=/ca")
    assert (url.service, url.sentinels) == ("my main", [("a", 26379), ("b", 1), ("::1", 2), ("::2", 26379)])
    names = ("username", "password", "db", "ssl_ca_certs")
    assert [url.options[name] for name in names] == ["u", "p@,s", 3, "/ca"]
    assert [url.sentinel_options[name] for name in names] == [None, "s&", 0, "/ca"]
    assert "hunter" not in repr(IndexAddress("app", "cluster", "redis://:hunter@a"))
    assert "p@,s" not in repr(url) and "s&" not in repr(url)


def test_a_plain_url_may_have_an_ipv6_address_and_a_comma():
    options = parse_redis_url("redis://:a,b@[::1]:7/2").options
    assert options == {"password": "a,b", "host": "::1", "port": 7, "db": 2, "protocol": 2}


@pytest.mark.parametrize(
    "url",
    [
        "redis://",
        "REDIS://Host.Example/",
        "redis://a/main",
        "redis://a/1/?db=2#note",
        "redis://u:p@ss:word@a:1/%33",
        "redis://a?password=p@ss&username=u&client_name=&socket_timeout=0.2&socket_keepalive=yes",
        "rediss://:p%2Fss@[::1]?ssl_cert_reqs=none&ssl_check_hostname=false&ssl_min_version=771",
        "unix://u:p@/run/redis@1.sock?db=3",
    ],
)
def test_a_url_means_what_redis_py_made_of_it_in_the_release(url):
    assert parse_redis_url(url).options == parse_url(url) | {"protocol": 2}


async def test_a_read_waits_for_less_than_a_short_socket_timeout(open_feed):
    client = AsyncMock(**{"xread.return_value": []})
    await open_feed("unix:///unused?socket_timeout=0.2")._read(None, client)
    assert client.xread.call_args.kwargs["block"] == 100


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:hunter@a?timeout=1", "unknown option 'timeout'"),
        ("redis://:hunter@a?sentinel_password=hunter", "unknown option 'sentinel_password'"),
        ("redis://:hunter@a?ssl_ca_certs=/ca", "'ssl_ca_certs', which a redis:// connection does not take"),
        ("rediss://:hunter@a?ssl_cert_reqs=CERT_NONE", "wrong value for ssl_cert_reqs"),
        ("redis://:hunter@a?socket_timeout=soon", "wrong value for socket_timeout"),
        ("redis+sentinel://:hunter@a/main/first", "database that is not a number"),
        ("redis://:hunter@a:1,b:2", "several hosts"),
        ("redis+sentinel://:hunter@a", "must name the sentinels and their primary"),
        ("redis+sentinel://:hunter@a:b/main", "port"),
        ("redis://:1#hunter@a", "percent-encode"),
        ("redis://:1/hunter@a", "percent-encode"),
        ("redis://:1?hunter@a", "percent-encode"),
        ("redis://:1?hunter=b@a", "unknown option"),
    ],
)
def test_a_wrong_url_is_refused_by_its_cause_and_without_its_password(url, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        parse_redis_url(url)
    assert "hunter" not in str(refusal.value)


async def test_a_url_that_was_written_for_another_program_works(redis_server, open_feed, background):
    options = "protocol=3&decode_responses=True&encoding=utf-16&client_name=a&health_check_interval=1&socket_timeout=9"
    feed = open_feed(f"{redis_server.url}?{options}&retry_on_timeout=yes&max_connections=1&db=1")
    holder = Holder(feed, background, KEYS[:5000])
    await holder.publisher.sync()
    mirror = Mirror(feed)
    await mirror.step()
    assert shown(mirror) == holder.keys
    assert await feed.merge_epochs({"disk": 1}) == {"disk": 1}


async def test_a_server_that_quotes_the_password_is_not_quoted(short_path, open_feed):
    server = RedisServer(short_path, "--rename-command", "AUTH", "")
    try:
        with pytest.raises(ConnectionError, match=r"unknown command .AUTH.$"):
            await open_feed(f"unix://:hunter@{server.socket}").merge_epochs({})
    finally:
        server.stop()
