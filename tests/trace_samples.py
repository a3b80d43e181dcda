"""Small traces in each format."""

import json


def row(at_ms, ids, tokens=None, output=10):
    """A request in Mooncake's format. By default its prompt fills its blocks of 512 tokens."""
    return {"timestamp": at_ms, "input_length": tokens or 512 * len(ids), "output_length": output, "hash_ids": ids}


def lines(*objects):
    return "".join(json.dumps(each) + "\n" for each in objects)


def turn(at_s, ids, output=10):
    """A request of a session. Its prompt has 7 tokens after its last block of 64."""
    return {"type": "n", "t": at_s, "in": 64 * len(ids) + 7, "out": output, "hash_ids": ids}


def session(*requests, scope="local"):
    return {"id": "s", "block_size": 64, "hash_id_scope": scope, "requests": list(requests)}


def write_sessions(folder, count, turns, first_blocks=8):
    """Writes `count` sessions that share nothing. Their turns are 10 s apart, and each adds two blocks."""
    folder.mkdir()
    for number in range(count):
        requests = [turn(10 * step, list(range(first_blocks + 2 * step))) for step in range(turns)]
        (folder / f"{number}.json").write_text(json.dumps(session(*requests)))
    return folder


def shared_length(first, second):
    """The length of the common prefix."""
    for position, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours != theirs:
            return position
    return min(len(first), len(second))
