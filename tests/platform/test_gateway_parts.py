import json

import pytest

from kvgrid.gateway.access import Access
from kvgrid.gateway.body import inspect_body
from kvgrid.gateway.errors import Refusal
from kvgrid.replica.usage import annotate_events


@pytest.mark.parametrize(
    ("api_key", "admin_key", "loopback", "offered", "user", "admin"),
    [
        (None, None, True, None, 200, 200),
        (None, None, False, None, 200, 403),
        ("u", None, True, None, 401, 401),
        ("u", None, False, "u", 200, 403),
        ("u", "a", False, "u", 200, 403),
        ("u", "a", False, "a", 200, 200),
        ("u", "a", True, "é", 401, 401),
        (None, "a", True, None, 200, 401),
    ],
)
@pytest.mark.parametrize("header", ["authorization", "x-api-key"])
def test_who_may_call_what(api_key, admin_key, loopback, offered, user, admin, header):
    access = Access(api_key, admin_key, loopback)
    headers = {header: f"Bearer {offered}" if header == "authorization" else offered} if offered else {}

    def status(require):
        try:
            require(headers)
        except Refusal as refusal:
            return refusal.status
        return 200

    assert (status(access.require_user), status(access.require_admin)) == (user, admin)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["kv_transfer_params", r"kv\u005ftransfer_params"])
def test_the_connectors_field_is_stripped_however_it_is_spelt(encoding, name):
    body = inspect_body(f'{{"model": "m", "{name}": 1, "vllm_xargs": {{"{name}": 1}}}}'.encode(encoding))
    assert (body.model, json.loads(body.content.decode())) == ("m", {"model": "m", "vllm_xargs": {}})


def test_only_the_usage_event_of_a_stream_is_changed():
    text = b'data: {"choices":[{"text":%s}],"usage":null}\n\n' % json.dumps('"usage":{').encode()
    report = {"cached": {"hbm": 16, "disk": 256}}
    events = annotate_events(text + b'data: {"usage":{"prompt_tokens":300}}\n\ndata: [DONE]\n\n', lambda: report)
    first, usage, done, _ = events.split(b"\n\n")
    assert (first, done) == (text.rstrip(), b"data: [DONE]")
    assert json.loads(usage[6:]) == {
        "usage": {"prompt_tokens": 300, "prompt_tokens_details": {"cached_tokens": 272}},
        "kvgrid": report,
    }
