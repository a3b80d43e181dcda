import re
from contextlib import closing
from importlib.resources import files

import pytest

from tests.browser import open_browser
from tests.status_server import (
    MARKUP,
    PAGE_POLICY,
    StatusServer,
    degraded,
    healthy,
    idle,
    tenant_usage,
    with_nodes_and_pins,
)


@pytest.fixture(scope="module")
def browser():
    """Timers run 20 times faster in it, so that the page polls every 100 ms."""
    with open_browser() as browser:
        fast_timers = "{ const wait = setTimeout; window.setTimeout = (action, ms) => wait(action, ms / 20); }"
        browser.page.add_init_script(fast_timers)
        yield browser


@pytest.fixture
def server():
    with closing(StatusServer()) as server:
        yield server


def test_the_mock_has_the_gateways_content_security_policy():
    assert f'"{PAGE_POLICY}"' in files("kvgrid.gateway.admin").joinpath("routes.py").read_text()


@pytest.mark.parametrize("path", ["/cache", "/cache/"])
def test_a_healthy_cache_shows_its_figures_under_a_route_prefix(browser, server, path):
    text = " ".join(browser.open(server.url + path).split())
    for expected in (
        "All is well Hit rate 75.0%",
        "Prefill saved 1,235 s",
        "10.0.0.7 1f3a1f3a1f3a DRAM 75.0% 48 GiB of 64 GiB Disk 25.0% 512 GiB of 2 TiB",
        "17 running 75.0% hit rate",
        "new 200,000",
        "acme 3 GiB DRAM 300 GiB Disk",
        "9c41d7e0 expires in 3 h",
    ):
        assert expected in text
    assert browser.evaluate("document.querySelectorAll('#chart rect[fill*=dram]').length") == 90


def test_usage_and_the_shared_tier_are_shown_as_plain_text(browser, server):
    server.status["totals"] = idle()["totals"]  # the replicas have restarted
    server.status["usage"]["tenants"] |= {f"team-{number}": tenant_usage(2, MARKUP) for number in range(101)}
    view = {"location": "s3://kv/a", "available": True, "capacity_bytes": 4 << 40, "used_bytes": 1 << 40}
    view |= {"erasing": True, "read": {"bytes": 1 << 30}, "write": {"bytes": 1 << 20}}
    cut_off = view | {"available": False, "capacity_bytes": 0}
    server.status["shards"] = [server.status["shards"][0] | {"shared": shared} for shared in (cut_off, view)]
    text = " ".join(browser.open(server.url + "/cache/").split())
    for expected in (
        "Hit rate 75.0%",
        f"acme llama 2,000 999,000 64,000 750,000 400K 200K 120K 30K team-0 {MARKUP} 4",
        "And 3 smaller.",
        "Shared tier s3://kv/aerasing",
        "Used 25.0% 1 TiB of 4 TiB 2 GiB read, 2 MiB written",
        "1 of 2 shards cannot reach it",
    ):
        assert expected in text
    browser.page.fill("#find", "BETA")
    assert "team-0" not in browser.text(containing="beta")


def test_pins_show_what_they_hold_and_nodes_what_happens_to_them(browser, server):
    server.status = with_nodes_and_pins()
    text = browser.open(server.url + "/cache/")
    assert "acme, llama: 2,048 tokens, 256 MiB" in text and "b7c2b7c2b7c2 is draining: 5 chunks moved" in text


def test_a_warning_is_shown_as_plain_text(browser, server):
    server.status["warnings"] = [MARKUP]
    text = browser.open(server.url + "/cache/")
    assert "All is well" in text and f"Warning: {MARKUP}" in text


def test_problems_come_first_as_plain_text_and_silent_parts_are_listed(browser, server):
    server.status = degraded()
    text = browser.open(server.url + "/cache/")
    top, rest = text.split("Hit rate", 1)
    assert all(problem in top for problem in server.status["degraded"]) and "All is well" not in text
    assert re.search(r"No answer\s+b7c2b7c2b7c2\s+⚠ it did not answer", rest)
    assert all(part in rest for part in (MARKUP, "draining", "qwen", "its attention is not supported"))
    assert browser.evaluate("document.images.length") == 0


def test_an_idle_cache_with_no_disk_divides_nothing_by_zero(browser, server):
    server.status = idle()
    assert "No misses yet" in browser.open(server.url + "/cache/")
    assert not re.search("NaN|Infinity|undefined", browser.evaluate("document.querySelector('main').innerHTML"))


def test_it_asks_for_the_key_until_it_is_right_and_keeps_it_for_the_tab(browser, server):
    server.key = "sesame"
    text = browser.open(server.url + "/cache/")
    assert "The admin key is required." in text and "Hit rate" not in text
    assert browser.evaluate("document.activeElement.type") == "password"
    assert "That key was refused" in browser.enter("barley")
    assert "All is well" in browser.enter("sesame")
    assert "All is well" in browser.open(server.url + "/cache")
    assert browser.evaluate("[Object.values(sessionStorage), localStorage.length]") == [["sesame"], 0]


def test_figures_are_marked_stale_while_the_server_is_away(browser, server):
    browser.open(server.url + "/cache/")
    server.status = None
    text = browser.text(containing="Cannot reach the server")
    assert "stale" in text and "75.0%" in text and "All is well" not in text
    server.status = healthy()
    assert "stale" not in browser.text(containing="All is well")
