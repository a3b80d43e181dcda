import gzip
import json
import lzma
import random
import re
import tracemalloc

import pytest

from kvgrid.tools.traces.files import TraceError
from kvgrid.tools.traces.reader import Trace
from kvgrid.tools.traces.reuse import ReuseTracker
from kvgrid.tools.traces.session import interleave
from tests.fuzz import mutate
from tests.trace_samples import lines, row, session, turn

ROWS = lines(row(0, [0, 1], 1000), row(5, [0, 1, 2]), row(9, [0, 3], 600))
SESSION = json.dumps(session(turn(0, [1, 2]), turn(4, [1, 2, 3])), indent=1)
HEADER = {"kvgrid_trace": 1, "block_size": 256, "model": "m"}
WAYS_TO_SAVE = {
    "plain": lambda text: text.encode(),
    "gz": lambda text: gzip.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", "\n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "numbers as text": lambda text: re.sub(r"\d+", r'"\g<0>"', text).encode(),
    "numbers with a point": lambda text: re.sub(r"\d+", r"\g<0>.0", text).encode(),
    "all at once": lambda text: gzip.compress(text.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
}


def reused(path, **options):
    trace = Trace(path, **options)
    reuse = ReuseTracker()
    requests = interleave(trace.sessions(), 1) if trace.has_sessions else trace.rows()
    return [reuse.add(request) for request in requests]


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("save", WAYS_TO_SAVE.values(), ids=WAYS_TO_SAVE)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, save):
    assert reused(write(tmp_path / "rows", save(ROWS))) == [0, 1024, 512]
    assert reused(write(tmp_path / "session", save(SESSION))) == [0, 128]


def test_a_folder_is_read_without_its_other_files(tmp_path):
    for name in ("a.json", "deeper/b.JSON.gz", "LICENSE", "._a.json", ".git/c.json"):
        write(tmp_path / name, SESSION if name[0] in "ad" else "not a trace")
    write(tmp_path / "empty.json", "\n")
    assert reused(tmp_path) == [0, 128, 0, 128]


def test_sessions_share_ids_only_if_they_say_so(tmp_path):
    shared, own = (session(turn(0, [1, 2]), scope=scope) for scope in ("global", "local"))
    assert reused(write(tmp_path / "t.jsonl", lines(shared, own, shared, own))) == [0, 0, 128, 0]


def test_mooncake_files_share_ids_only_if_one_carries_on_the_others_clock(tmp_path):
    write(tmp_path / "part-2.jsonl", lines(row(0, [1])))
    write(tmp_path / "part-10.jsonl", lines(row(7, [1])))
    write(tmp_path / "unrelated.jsonl", lines(row(0, [1]), row(3, [2])))
    assert reused(tmp_path) == [0, 0, 0, 512]


def test_an_id_after_another_prefix_is_another_block(tmp_path):
    rows = lines(row(0, [1, 2]), row(0, [3]), row(0, [3, 2]), row(0, [-1, 2**70]), row(0, [-1, 2**70]))
    assert reused(write(tmp_path / "t", rows)) == [0, 0, 512, 0, 1024]


def test_a_sub_agent_starts_its_duration_before_its_own_time(tmp_path):
    waited_for = {"type": "subagent", "t": 50, "duration_ms": 30_000, "requests": [turn(0, [7]), turn(25, [7, 8])]}
    launched = {"type": "subagent", "t": 61, "duration_ms": None, "requests": [turn(1, [7, 9])]}
    path = write(tmp_path / "t", lines(session(turn(0, [1]), turn(30, [1]), waited_for, launched)))
    assert [request.at_s for request in next(Trace(path).sessions())] == [0, 20, 30, 45, 62]
    assert reused(path) == [0, 0, 64, 64, 64]


def test_recordings_of_several_gateways_merge_by_time_and_may_be_still_growing(tmp_path):
    write(tmp_path / "a.jsonl", lines(HEADER, row(20, [1, 2], 600)) + '{"timestamp": 3')
    write(tmp_path / "b.jsonl", lines(HEADER, row(10, [1], 300), row(30, [1, 2, 3], 768)))
    assert reused(tmp_path) == [0, 256, 512]


def test_another_block_size_can_be_named_for_mooncakes_format(tmp_path):
    assert reused(write(tmp_path / "t", lines(*[row(0, [1, 2], 32)] * 2)), block_tokens=16) == [0, 32]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ROWS + "\n{oops\n", "line 5: not valid JSON"),
        (ROWS + lines({"timestamp": 1}), "line 4: object missing required field `input_length`"),
        (ROWS + lines(row(1, [1], -5)), "line 4: expected `int` >= 0 for `input_length`"),
        (ROWS + lines(row(1, ["a"])), r"line 4: expected `int`, got `str` for `hash_ids\[0\]`"),
        (ROWS + lines(row(1, [2.0**60])), "line 4: expected `int`, got `float`"),  # its last digits are lost
        (ROWS + lines(row("nan", [1])), "line 4: expected `float` >= 0.0 for `timestamp`"),
        (lines(row(0, [1], 5000)), "line 1: the id count disagrees with the length: 5,000 tokens fill 9 blocks of 512"),
        (SESSION.replace("199", "9999"), "line 16: request 2: the id count disagrees"),
        (SESSION.replace('"out"', '"put"'), "line 6: request 1: .* field `out`. 2 of the session's 2 requests are bad"),
        (SESSION[:-30], "not valid JSON: input data was truncated"),
        (lines(session(turn(0, [1])), session({"type": "subagent", "t": 1, "requests": [7]})), "line 2: request 1.1"),
        (gzip.compress(ROWS.encode())[:-12], "the compressed data is damaged or cut short"),
        (lines(HEADER | {"kvgrid_trace": 2}), "recordings of format 1 only"),
        ("[" + ROWS, "no list around them"),
        ("Hello\n", "line 1: not valid JSON"),
        ("", "no requests"),
        ('{"requests": [oops\n' + lines(session(turn(0, [1])), session(turn(0, [1]))), "line 1: not valid JSON"),
        (b"BZh91AY&SY", "only gzip and xz"),
    ],
    ids=range(18),
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, content, message):
    with pytest.raises(TraceError, match=f"bad.jsonl.*{message}"):
        reused(write(tmp_path / "bad.jsonl", content))


def test_a_folder_of_two_kinds_is_refused(tmp_path):
    write(tmp_path / "a.json", SESSION)
    write(tmp_path / "b.json", ROWS)
    with pytest.raises(TraceError, match="one kind"):
        Trace(tmp_path)


def test_a_file_beside_its_compressed_copy_is_refused(tmp_path):
    write(tmp_path / "a.jsonl", ROWS)
    write(tmp_path / "a.jsonl.gz", gzip.compress(ROWS.encode()))
    with pytest.raises(TraceError, match="count one trace twice"):
        Trace(tmp_path)


def test_memory_does_not_grow_with_rows_that_bring_no_new_block(tmp_path):
    path = write(tmp_path / "t", lines(row(1, list(range(10**6, 10**6 + 200)))) * 1500)
    reuse = ReuseTracker()
    tracemalloc.start()
    try:
        for request in Trace(path).rows():
            reuse.add(request)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (reuse.requests, reuse.distinct_blocks) == (1500, 200)
    assert peak < path.stat().st_size / 10


@pytest.mark.parametrize("sample", [ROWS, SESSION, lines(HEADER, row(0, [5, 6], 600))], ids=["rows", "session", "own"])
def test_a_damaged_trace_is_read_or_refused_and_never_crashes(tmp_path, sample):
    rng = random.Random(0)
    path = tmp_path / "trace"
    outcomes = set()
    for _ in range(600):
        path.write_bytes(mutate(rng.choice(list(WAYS_TO_SAVE.values()))(sample), rng))
        try:
            trace = Trace(path)
            reuse = ReuseTracker()
            for request in interleave(trace.sessions(), 2) if trace.has_sessions else trace.rows():
                assert reuse.add(request) is not None
            outcomes.add("read")
        except TraceError as error:
            assert str(path) in str(error)
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
