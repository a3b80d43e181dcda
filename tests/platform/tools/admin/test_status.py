import json
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from kvgrid.tools.up.banner import describe_shared_tier
from tests.status_server import MARKUP, StatusServer, degraded, healthy, idle, tenant_usage, with_nodes_and_pins


@pytest.fixture
def server(monkeypatch):
    with closing(StatusServer()) as server:
        monkeypatch.setenv("KVGRID_URL", server.url)
        monkeypatch.setenv("COLUMNS", "80")
        for name in ("KVGRID_ADMIN_KEY", "FORCE_COLOR", "TTY_COMPATIBLE"):
            monkeypatch.delenv(name, raising=False)
        yield server


@pytest.fixture
def watch(kvgrid, server, monkeypatch):
    """Watches while the server gives each status in turn, and then presses Ctrl-C."""

    def run(statuses, *options):
        server.status, *later = statuses

        def sleep(_):
            if not later:
                raise KeyboardInterrupt
            server.status = later.pop(0)

        monkeypatch.setattr("kvgrid.tools.admin.status.time", SimpleNamespace(sleep=sleep))
        return kvgrid("status", "--watch", *options)

    return run


def lines_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_a_healthy_server_is_shown_in_80_columns(kvgrid, server):
    code, text = kvgrid("status", "--url", server.url)
    assert code == 0 and text.startswith("All is well.\nHit rate 75.0%, and 1,234 s of prefill saved")
    assert {
        "1f3a1f3a1f3a 10.0.0.7 ████░░ 75% of 64 GiB ██░░░░ 25% of 2 TiB",
        "k3v9x2ab llama 1f3a1f3a1f3a 17 75.0%",
        "dram 200,000 20.0% " + "▃" * 45,
        "remote 30,000 3.0% " + "·" * 45,
        "new 200,000 80.0% " + "█" * 19 + "░" * 5,
        "acme 3 GiB 300 GiB",
        "9c41d7e0 in 3 h",
    } <= set(lines_of(text))
    assert text.index("new") < text.index("evicted") < text.index("deadline")


def test_usage_is_shown_exactly_and_outlasts_the_replicas(kvgrid, server):
    server.status["totals"] = idle()["totals"]
    server.status["usage"]["tenants"]["large"] = tenant_usage(10**8 + 1, model="organisation/a-model-with-a-long-name")
    text = kvgrid("status")[1]
    assert "Hit rate 75.0%" in text and "200,000,002  99,900,000,999  75,000,000,750  6,400,000,064" in text
    of_llama = lines_of(text[text.index("Usage of llama") : text.index("Usage of organisation/a-model")])
    assert {"acme 2,000 999,000 750,000 64,000", "acme 400,000 200,000 120,000 30,000"} <= set(of_llama)


def test_of_hundreds_of_tenants_the_largest_are_shown(kvgrid, server):
    server.status["usage"]["tenants"] = {f"team-{number}": tenant_usage(number) for number in range(1, 301)}
    server.status["tenants"] = {f"team-{number}": {"dram_bytes": number, "disk_bytes": 0} for number in range(1, 301)}
    text = kvgrid("status")[1]
    assert [text.count(part) for part in ("team-281", "team-280", "And 280 smaller")] == [3, 0, 2]


def test_the_shared_tier_is_shown_once_as_a_shard_that_reaches_it_sees_it(kvgrid, server):
    view = {"location": "s3://kv/a", "available": False, "capacity_bytes": 0, "used_bytes": 0, "erasing": False}
    shard = server.status["shards"][0]
    server.status["shards"] = [shard | {"shared": view}]
    assert "s3://kv/a no answer" in lines_of(kvgrid("status")[1])
    assert describe_shared_tier(server.status) is None
    view = view | {"available": True, "capacity_bytes": 4 << 40, "used_bytes": 2 << 40, "erasing": True}
    server.status["shards"].append(shard | {"shared": view})
    assert lines_of(kvgrid("status")[1]).count("s3://kv/a ███░░░ 50% of 4 TiB, erasing") == 1
    assert describe_shared_tier(server.status) == "The shared tier at s3://kv/a holds 2 TiB of 4 TiB."


def test_problems_come_first_word_for_word_and_the_exit_status_is_1(kvgrid, server):
    server.status = degraded()
    server.status["degraded"].append("supervisor: \x1b[36mray::Supervisor\x1b[39m died\x07")
    code, text = kvgrid("status")
    top, rest = " ".join(text.split()).split("Hit rate", 1)
    assert code == 1 and top.startswith("DEGRADED") and MARKUP in top and "ray::Supervisor died " in top
    for expected in ("b7c2b7c2b7c2 no answer", "qwen b7c2b7c2b7c2 - no answer", "is draining", "bypasses the cache"):
        assert expected in rest


def test_pins_show_what_they_hold_and_nodes_what_happens_to_them(kvgrid, server):
    server.status |= with_nodes_and_pins()
    assert {
        "9c41d7e0 in 3 h acme llama 2,048 256 MiB",
        "b7c2b7c2b7c2 is draining: 5 chunks moved, 9 left.",
        "Each of c1c1c1c1c1c1, d2d2d2d2d2d2 is kept: it runs [bold]Training.",
    } <= set(lines_of(kvgrid("status")[1]))


def test_a_warning_is_shown_and_is_no_failure(kvgrid, server):
    server.status["warnings"] = ["The disk tier is small."]
    code, text = kvgrid("status")
    assert code == 0 and "\nWarning: The disk tier is small.\n" in text


def test_a_server_of_the_first_release_has_no_warnings_and_no_usage(kvgrid, server):
    del server.status["warnings"], server.status["usage"]
    code, text = kvgrid("status")
    assert code == 0 and "since the replicas started" in text


def test_an_idle_server_with_no_disk_has_no_hit_rate(kvgrid, server):
    server.status = idle()
    code, text = kvgrid("status")
    assert code == 0 and "Hit rate -" in text and "none" in text and "Missed" not in text


@pytest.mark.parametrize(("sample", "expected"), [(healthy, 0), (degraded, 1)])
def test_json_is_the_servers_answer_with_the_same_exit_status(kvgrid, server, sample, expected):
    server.status = sample()
    code, text = kvgrid("status", "--json")
    assert (code, json.loads(text)) == (expected, server.status)


def test_the_admin_key_is_sent(kvgrid, complaint, server):
    server.key = "sesame"
    assert "The admin key is required" in complaint("status")
    assert kvgrid("status", "--admin-key", "sesame")[0] == 0


@pytest.mark.parametrize(("answer", "expected"), [(None, "Cannot reach"), ({"ok": True}, "not a kvgrid server")])
def test_a_server_that_gives_no_status_is_one_line(complaint, server, answer, expected):
    server.status = answer
    assert expected in complaint("status")


@pytest.mark.parametrize("on_terminal", [False, True])
def test_watching_outlasts_the_server_and_ends_cleanly(watch, monkeypatch, on_terminal):
    if on_terminal:
        monkeypatch.setenv("FORCE_COLOR", "1")
        monkeypatch.setenv("TERM", "xterm")
    code, text = watch([None, healthy(), None, degraded()])
    assert code == 0 and text.count("are stale") == 1
    assert text.index("Cannot reach") < text.index("All is well") < text.index("are stale") < text.index("DEGRADED")
    assert ("\x1b[?1049l" in text) == on_terminal


def test_watching_json_prints_one_line_per_poll(watch):
    statuses = [healthy(), None, degraded()]
    code, text = watch(statuses, "--json")
    first, away, last = map(json.loads, text.splitlines())
    assert code == 0 and [first, last] == statuses[::2] and "Cannot reach" in away["error"]


def test_registering_the_command_imports_neither_httpx_nor_the_view():
    probe = "import sys, kvgrid.tools.admin.status; print({'httpx', 'rich.table'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "set()\n"
