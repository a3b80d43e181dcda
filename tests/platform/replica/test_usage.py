import json

from kvgrid.replica.usage import annotate_events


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
