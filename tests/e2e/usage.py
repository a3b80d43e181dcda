"""Sends requests of every kind, and adds up what their answers state, as a tenant that checks its bill would."""

import json
from collections import Counter

from tests.e2e.harness import Client, tokens

FIGURES = ("requests", "prompt_tokens", "cached_tokens", "output_tokens", "hbm", "dram", "disk", "remote")


def figures(counts):
    """Of one entry of /cache/usage."""
    return +Counter({name: (counts | counts["cached"])[name] for name in FIGURES})


def usage_of(client):
    answer = client.http.get("/cache/usage").raise_for_status().json()
    return {tenant: figures(counts) for tenant, counts in answer["tenants"].items()}


def request_lines(run_directory):
    """What the gateways have logged, by request id."""
    logs = (run_directory / "ray/session_latest/logs/serve").glob("replica_*_Gateway_*.log")
    lines = [line for log in logs for line in log.read_text().splitlines() if '{"event":"request"' in line]
    parsed = [json.loads(line[line.index("{") :]) for line in lines]
    return {line["request_id"]: line for line in parsed}


class Team(Client):
    """A tenant's client. `stated` is the sum of its answers, and `stated_by_id` has each."""

    def __init__(self, url, key):
        super().__init__(url, key)
        self.http.headers["connection"] = "close"  # so that each request may go to another gateway
        self.stated_by_id = {}

    @property
    def stated(self):
        return sum(self.stated_by_id.values(), Counter())

    def ask(self, path, **body):
        response = self.http.post(path, json={"model": "tiny"} | body)
        assert response.status_code == 200, response.text
        if body.get("stream"):
            parts = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
        else:
            parts = [response.json()]
        usage = {}
        cached = {}
        for part in parts:
            usage |= (part.get("response") or part.get("message") or part).get("usage") or {}
            cached = part.get("kvgrid", {}).get("cached", cached)
        if not usage:  # the request's own numbers must then be certain
            assert body["ignore_eos"]
            usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"] * body.get("n", 1)}
        self.stated_by_id[response.headers["x-request-id"]] = _stated(usage) + Counter(cached)

    def ask_every_api(self, seed):
        prompt = tokens(600, seed)
        chat = [{"role": "user", "content": " ".join(map(str, tokens(60, seed)))}]
        with_usage = {"stream": True, "stream_options": {"include_usage": True}}
        self.ask("/v1/completions", prompt=prompt, max_tokens=3)
        self.ask("/v1/completions", prompt=[prompt, tokens(30)], n=2, max_tokens=3)
        self.ask("/v1/completions", prompt=[prompt, tokens(20)], max_tokens=2, **with_usage)
        self.ask("/v1/completions", prompt=tokens(40), n=2, max_tokens=5, ignore_eos=True, stream=True)
        self.ask("/v1/chat/completions", messages=chat, n=2, max_tokens=3)
        self.ask("/v1/chat/completions", messages=chat, max_tokens=9, stop=["e", "a"], **with_usage)
        for stream in (False, True):
            self.ask("/v1/responses", input=chat, max_output_tokens=3, stream=stream)
            self.ask("/v1/messages", messages=chat, max_tokens=3, stream=stream)


def _stated(usage):
    """Anthropic's `input_tokens` leave out the tokens that were read from the cache or written to it."""
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    read = usage.get("cache_read_input_tokens") or 0
    written = usage.get("cache_creation_input_tokens") or 0
    return Counter(
        requests=1,
        prompt_tokens=usage.get("prompt_tokens") or usage["input_tokens"] + read + written,
        cached_tokens=details.get("cached_tokens") or read,
        output_tokens=usage.get("completion_tokens") or usage.get("output_tokens") or 0,
    )
