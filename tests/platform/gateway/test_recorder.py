import hashlib
import json
import shutil
from http import HTTPStatus

import pytest

from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.recorder import Recorder
from kvgrid.messages import Head
from kvgrid.tools.traces.reader import Trace
from kvgrid_router.cost import Prompt

EVENT = b'data: {"choices":[{"text":"\\"completion_tokens\\":999"}],"usage":null}\n\n'


def watch(recorder, tokens, *parts, status=200):
    async def answer():
        for part in (Head(status, []), *parts):
            if isinstance(part, Exception):
                raise part
            yield part

    keys = [hashlib.sha256(bytes(depth)).digest() for depth in range(tokens // 256)]
    return recorder.watch(Prompt(tokens, keys, 256, session="alice@example.org"), answer())


async def finish(parts):
    return [part async for part in parts]


@pytest.fixture
def recorder(tmp_path):
    return Recorder(tmp_path / "t", "m")


def recorded(tmp_path):
    return [(row.prompt_tokens, row.output_tokens) for row in Trace(tmp_path).rows()]


async def test_rows_have_format_1_and_name_no_one(recorder, tmp_path):
    await finish(watch(recorder, 600, b'{"usage":{"completion_tokens":7}}'))
    await recorder.save()
    (file,) = (tmp_path / "t").iterdir()
    header, row = map(json.loads, file.read_text().splitlines())
    assert header == {"kvgrid_trace": 1, "block_size": 256, "model": "m"}
    assert list(row) == ["timestamp", "input_length", "output_length", "hash_ids", "session"]
    assert (len(row["hash_ids"]), "alice" in row["session"], file.stat().st_mode & 0o777) == (2, False, 0o600)


async def test_rows_keep_the_order_of_arrival_and_leave_out_refusals(recorder, tmp_path):
    slow = watch(recorder, 300, EVENT * 2, EVENT, EVENT)
    await anext(slow)
    assert (await finish(watch(recorder, 400, EVENT, b'data: {"usage":{"output_tokens":9}}')))[1] == EVENT
    await finish(watch(recorder, 500, b"{}", status=400))
    with pytest.raises(Refusal):
        await finish(watch(recorder, 600, Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "no replica")))
    await recorder.save()
    assert not list((tmp_path / "t").iterdir())
    await anext(slow), await anext(slow), await slow.aclose()
    await recorder.save()
    assert recorded(tmp_path) == [(300, 3), (400, 9)]


async def test_a_failing_disk_drops_rows_and_recording_resumes_in_a_new_file(recorder, tmp_path):
    for tokens, change in ((100, shutil.rmtree), (200, lambda path: path.mkdir()), (300, lambda _: None)):
        await finish(watch(recorder, tokens, EVENT))
        await recorder.save()
        change(tmp_path / "t")
    assert recorded(tmp_path) == [(300, 1)]
