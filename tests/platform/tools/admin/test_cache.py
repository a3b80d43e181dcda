"""What each `kvgrid cache` command sends, and what it prints of the answer."""

import json
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pytest

NODE = "1f3a" * 14
PIN = "9c41d7e09c41d7e0"
PROMPT = {"request": {"prompt": "Hello"}}


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Gives its `answers` in turn, and notes each call's path and body. An answer with `status` is a refusal."""
    server = SimpleNamespace(answers=[], calls=[])

    def request(_method, url, **options):
        body = json.loads(json.dumps(options["json"]))
        server.calls.append((urlsplit(url).path, body))
        answer = server.answers.pop(0)
        return httpx.Response(answer.get("status", 200), json={"unreachable": []} | answer)

    monkeypatch.setattr(httpx, "request", request)
    monkeypatch.delenv("KVGRID_URL", raising=False)
    (tmp_path / "request.json").write_text(json.dumps(PROMPT["request"]))
    return server


def refusal(status, message):
    return {"status": status, "error": {"message": message}}


@pytest.mark.parametrize(
    ("command", "body", "answer", "printed"),
    [
        (
            "pin request.json --ttl 12h --tenant acme",
            PROMPT | {"tenant": "acme", "ttl": "12h"},
            {"pin": PIN, "tokens": 2048, "until": 1e9},
            f"Pinned 2,048 tokens as {PIN} until 2001-09-0",
        ),
        ("unpin request.json", PROMPT | {"tenant": None}, {"pin": PIN}, f"Unpinned {PIN}.\n"),
        (f"unpin {PIN}", {"pin": PIN}, {"pin": PIN}, f"Unpinned {PIN}.\n"),
        (
            "evict request.json",
            PROMPT | {"tenant": None, "model": None, "force": False},
            {"chunks": 2},
            "Evicted 2 chunks.\n",
        ),
        (
            "evict --tenant acme --force",
            {"tenant": "acme", "model": None, "force": True},
            {"tenant": "acme"},
            "Evicted all of acme.\n",
        ),
        ("evict --model m", {"tenant": None, "model": "m", "force": False}, {"model": "m"}, "Evicted all of m.\n"),
        (
            "flush",
            {},
            {"dropped": 3, "indexed": False},
            "Flushed. 3 stores were dropped since the start. The index does not show it all yet.\n",
        ),
        ("clear HBM disk", {"tiers": ["hbm", "disk"]}, {"cleared": ["hbm", "disk"]}, "Cleared hbm, disk.\n"),
        (
            "drain 1f3a",
            {"node": "1f3a", "undo": False},
            {"node": NODE, "moved": 7, "not_moved": 0},
            "Moved 7 chunks. Node 1f3a1f3a1f3a can be stopped.\n",
        ),
        ("drain 1f3a --undo", {"node": "1f3a", "undo": True}, {"node": NODE}, "Node 1f3a1f3a1f3a takes chunks again."),
    ],
)
def test_a_command_calls_its_route_and_reports_the_answer(kvgrid, server, command, body, answer, printed):
    server.answers = [answer]
    name, *options = command.split()
    code, text = kvgrid("cache", name, *options)
    assert server.calls == [(f"/cache/{name}", body)]
    assert code == 0
    assert text.startswith(printed)


@pytest.mark.parametrize("options", [[], ["request.json", "--model", "m"], ["--tenant", "acme", "--model", "m"]])
def test_evict_takes_exactly_one_kind_of_target(complaint, server, options):
    assert "Give a request's file, or --tenant, or --model" in complaint("cache", "evict", *options)


def test_parts_that_did_not_answer_are_named_after_the_result(kvgrid, server):
    shard = {"id": None, "node": NODE, "problems": ["it timed out"]}
    replica = {"id": "k3v9", "node": NODE, "model": "m", "problems": ["it died"]}
    server.answers = [{"cleared": ["dram"], "unreachable": [shard, replica]}]
    message, text = kvgrid("cache", "clear", "dram")
    assert text == "Cleared dram.\n"
    assert "No answer from 1f3a1f3a1f3a (it timed out); k3v9 (it died)." in message


def test_a_drain_that_leaves_chunks_behind_fails(complaint, server):
    server.answers = [{"node": NODE, "moved": 7, "not_moved": 2}]
    assert "Moved 7 chunks from node 1f3a1f3a1f3a, but not 2" in complaint("cache", "drain", "1f3a")


def test_explain_says_where_each_range_is_and_where_the_request_would_go(kvgrid, server):
    holders = [{"tier": "hbm", "replica": "k3v9"}, {"tier": "disk", "node": NODE}]
    candidate = {"replica": "k3v9", "hbm_tokens": 1024, "queue_s": 0.0, "restore_s": 0.02, "prefill_s": 1.5}
    answer = {
        "model": "m",
        "tenant": "default",
        "prompt_tokens": 1300,
        "chunk_tokens": 256,
        "restorable_tokens": 1024,
        "evicted_tokens": 256,
        "prefix": [{"start": 0, "end": 1024, "held_by": holders}, {"start": 1024, "end": 1280, "held_by": []}],
        "route": {"replica": "k3v9", "why": "it is soonest", "candidates": [candidate]},
    }
    server.answers = [answer]
    _, text = kvgrid("cache", "explain", "request.json")
    assert text.splitlines() == [
        "1,300 tokens for m, tenant default, in chunks of 256.",
        "          0 to 1,024     hbm of k3v9, disk of 1f3a1f3a1f3a",
        "      1,024 to 1,280     nowhere",
        "      1,280 to 1,300     less than a chunk, which only an engine's own cache keeps",
        "1,024 tokens can be restored from DRAM or disk. The next 256 were evicted.",
        "It would go to k3v9: it is soonest.",
        "  k3v9  queue 0 ms + restore 20 ms + prefill 1.5 s, with 1,024 tokens in HBM",
    ]


def test_warm_skips_what_is_refused_or_bypassed_and_then_flushes(kvgrid, server, tmp_path):
    (tmp_path / "requests.jsonl").write_text('{"prompt": "Hello"}\n' * 4)
    warmed = {"prompt_tokens": 600, "cached": {"hbm": 16, "disk": 256}}
    server.answers = [warmed, refusal(400, "Too long."), warmed | {"bypass": "it is odd"}, warmed, {}]
    message, text = kvgrid("cache", "warm", "requests.jsonl", "--concurrency", 1, "--tenant", "acme")
    assert text == "Warmed 2 requests: 1,200 tokens, 544 cached before.\n"
    assert message == "kvgrid: 2 requests were not warmed."
    assert server.calls == [("/cache/warm", PROMPT | {"tenant": "acme"})] * 4 + [("/cache/flush", {})]


def test_warm_stops_when_its_key_is_refused(complaint, server, tmp_path):
    (tmp_path / "requests.jsonl").write_text('{"prompt": "Hello"}\n' * 4)
    server.answers = [refusal(401, "The admin key is required.")]
    assert "The admin key is required" in complaint("cache", "warm", "requests.jsonl", "--concurrency", 1)
    assert len(server.calls) == 1


def test_warm_stops_when_its_first_requests_are_all_refused_alike(complaint, server, tmp_path):
    (tmp_path / "requests.jsonl").write_text('{"prompt": "Hello"}\n' * 50)
    server.answers = [refusal(400, "Say whose prompt this is.")] * 5
    message = complaint("cache", "warm", "requests.jsonl", "--concurrency", 1)
    assert message.endswith("the first 5 requests were all refused: Say whose prompt this is.")


def test_a_pin_says_whose_it_is_and_what_it_holds(kvgrid, server):
    server.answers = [{"pin": PIN, "tokens": 2048, "until": 1e9, "tenant": "acme", "model": "m", "bytes": 1 << 28}]
    assert kvgrid("cache", "pin", "request.json", "--ttl", "1h")[1].endswith("256 MiB of m for the tenant acme.\n")


@pytest.mark.parametrize(
    ("variable", "options", "origin"),
    [
        (None, [], "No key was sent"),
        ("KVGRID_API_KEY", [], "came from KVGRID_API_KEY"),
        ("KVGRID_ADMIN_KEY", ["--admin-key", "typo"], "came from --admin-key"),
    ],
)
def test_a_refused_key_is_traced_to_its_origin(complaint, server, monkeypatch, variable, options, origin):
    for name in ("KVGRID_API_KEY", "KVGRID_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, "sesame")
    server.answers = [refusal(401, "The admin key is wrong.")]
    message = complaint("cache", "flush", *options)
    assert origin in message and "sesame" not in message and "typo" not in message


@pytest.mark.parametrize(
    ("status", "text", "expected"),
    [
        (404, "Path '/cache/status' not found. Ping http://.../-/routes for available routes.", "still starting"),
        (500, "Internal Server Error", "may be starting"),
        (503, "Service Unavailable", "may be starting"),
        (404, "<h1>Not Found</h1>", "is not a kvgrid server"),
    ],
)
def test_a_server_that_is_starting_is_told_from_another_program(complaint, monkeypatch, status, text, expected):
    monkeypatch.setattr(httpx, "request", lambda *_, **__: httpx.Response(status, text=text))
    assert expected in complaint("status")
