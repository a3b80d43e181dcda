"""Traces in other units than Mooncake's, and files that are taken for traces."""

import json

import pytest

from kvgrid.tools.traces.files import TraceError
from kvgrid.tools.traces.reader import Trace
from tests.trace_samples import lines, row, session, turn

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
IN_2025_S = 1_750_000_000
BAILIAN = [
    row(at_s, [0, number], 32) | {"chat_id": number, "parent_chat_id": -1, "type": "text", "turn": 1}
    for number, at_s in enumerate((0.0, 10.0, 20.0, 30.0), 1)
]
RECORDING = lines({"kvgrid_trace": 1, "block_size": 512, "model": "m"}, row(IN_2025_S, [1]))


@pytest.fixture
def trace_of(tmp_path):
    def read(content, **options):
        (tmp_path / "t.jsonl").write_text(content)
        return Trace(tmp_path / "t.jsonl", **options)

    return read


def times(trace):
    return [request.at_s for request in trace.rows()]


def test_a_bailian_trace_is_planned_in_seconds_and_blocks_of_16(kvgrid, tmp_path):
    (tmp_path / "t").write_text(lines(*BAILIAN))
    plan = json.loads(kvgrid("plan", "--trace", "t", "--json")[1])
    assert (plan["requests_per_s"], plan["block_tokens"], plan["ideal_hit_rate"]) == (4 / 30, 16, 3 / 8)
    plan = json.loads(kvgrid("plan", "--trace", "t", "--trace-time-unit", "ms", "--json")[1])
    assert plan["requests_per_s"] == 4 / 0.03


def test_plan_and_bench_say_which_unit_they_assume(kvgrid, tmp_path, monkeypatch):
    (tmp_path / "t").write_text(lines(row(0, [1]), row(10, [1])))
    printed = []
    monkeypatch.setattr("rich.console.Console.print", lambda _, *parts, **options: printed.extend(map(str, parts)))
    for command in (["plan"], ["bench", "trace", "--url", "not even a url"]):
        for options, notes in (([], 1), (["--trace-time-unit", "s"], 0)):
            printed.clear()
            kvgrid(*command, "--trace", "t", *options)
            assert sum("timestamps are read as milliseconds" in line for line in printed) == notes


@pytest.mark.parametrize("unit", PER_SECOND)
def test_a_unit_can_be_given_and_a_date_shows_its_own(trace_of, unit):
    given = trace_of(lines(row(0, [1]), row(3 * PER_SECOND[unit], [1])), time_unit=unit)
    assert (times(given), given.notes) == ([0, 3], [])
    dated = trace_of(lines(*(row((IN_2025_S + at_s) * PER_SECOND[unit], [1]) for at_s in (0, 3))))
    assert times(dated) == pytest.approx([IN_2025_S, IN_2025_S + 3], abs=1e-3, rel=0)
    assert "recent date" in dated.notes[0]
    (only,) = trace_of(lines(session(turn(3 * PER_SECOND[unit], [1]))), time_unit=unit).sessions()
    assert [request.at_s for request in only] == [3]


def test_the_files_of_a_trace_have_one_unit(tmp_path):
    (tmp_path / "day-1.jsonl").write_text(lines(row(0, [1])))
    (tmp_path / "day-21.jsonl").write_text(lines(row(IN_2025_S, [1])))
    assert times(Trace(tmp_path)) == [0, IN_2025_S / 1000]
    (tmp_path / "other.jsonl").write_text(lines(*BAILIAN))
    with pytest.raises(TraceError, match="one kind"):
        Trace(tmp_path)


def test_a_recording_keeps_its_units_and_says_so(trace_of):
    assert trace_of(RECORDING).notes == []
    trace = trace_of(RECORDING, time_unit="s", block_tokens=16)
    assert times(trace) == [IN_2025_S / 1000]
    assert [note.split()[0] for note in trace.notes] == ["--trace-block-tokens", "--trace-time-unit"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 10:00:00,900,12\n", "lengths alone show no reuse"),
        ("Monday\n\nTimestamp;Model;Request tokens;Response tokens\n5;a;9;1\n", "lengths alone show no reuse"),
        ("arrived_at\tinput_len\toutput_len\n0\t9\t1\n", "lengths alone show no reuse"),
        (lines({"timestamp": 0, "input_length": 9, "output_length": 1}), "lengths alone show no reuse"),
        (lines({"messages": [], "max_tokens": 9}), "the text of requests"),
        ('timestamp,input_length,output_length,hash_ids\n0,9,1,"[1]"\n', "it is a table"),
        ("PAR1\0", "it is Parquet"),
    ],
)
def test_other_data_is_refused_with_the_reason(tmp_path, content, cause):
    (tmp_path / "t.csv").write_text(content)
    for path in (tmp_path / "t.csv", tmp_path):
        with pytest.raises(TraceError, match=f"t.csv: .*{cause}"):
            Trace(path)


def test_ids_of_another_block_size_name_the_option(trace_of):
    with pytest.raises(TraceError, match="give --trace-block-tokens"):
        times(trace_of(lines(row(0, [1, 2], 32))))
