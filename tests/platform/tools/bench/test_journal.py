import json
from pathlib import Path

import pytest

JOURNAL_1 = Path(__file__).parent / "journal-1.jsonl"


@pytest.fixture
def header():
    return json.loads(JOURNAL_1.read_text().splitlines()[0])


def write_journal(folder, header):
    _, *entries = JOURNAL_1.read_text().splitlines(keepends=True)
    (folder / "journal.jsonl").write_text(json.dumps(header) + "\n" + "".join(entries))


def test_a_journal_of_format_1_still_reports(kvgrid, tmp_path):
    (tmp_path / "journal.jsonl").write_bytes(JOURNAL_1.read_bytes())
    assert kvgrid("bench", "--report", ".")[0] == 0
    runs = json.loads((tmp_path / "report.json").read_text())["runs"]
    assert [(each["arm"], each["requests"]) for each in runs] == [("hbm", 4), ("nvme", 4)]


def test_the_report_has_the_settings_and_hardware_that_another_release_wrote(kvgrid, tmp_path, header):
    header["study"]["later_option"] = [1, 2]
    header["hardware"]["later_fact"] = "x"
    write_journal(tmp_path, header)
    assert kvgrid("bench", "--report", ".")[0] == 0
    report = json.loads((tmp_path / "report.json").read_text())
    for member in ("study", "hardware"):
        assert json.dumps(report[member]) == json.dumps(header[member])


def test_a_later_format_asks_for_an_upgrade_whatever_its_settings_look_like(complaint, tmp_path, header):
    write_journal(tmp_path, header | {"format": 2, "study": {"windows": "many"}, "hardware": {}})
    assert "has format 2, and this kvgrid reads 1" in complaint("bench", "--report", ".")


@pytest.mark.parametrize("member", ["windows", "sessions", "workload"])
def test_a_header_that_lacks_a_setting_is_called_damaged(complaint, tmp_path, header, member):
    del header["study"][member]
    write_journal(tmp_path, header)
    message = complaint("bench", "--report", ".")
    assert "line 1 is damaged" in message and member in message


@pytest.mark.parametrize(("member", "value"), [("windows", "many"), ("windows", 0), ("replicas", None), ("pace", 1)])
def test_a_header_with_an_unusable_setting_is_called_damaged(complaint, tmp_path, header, member, value):
    header["study"][member] = value
    write_journal(tmp_path, header)
    message = complaint("bench", "--report", ".")
    assert "line 1 is damaged" in message and member in message
