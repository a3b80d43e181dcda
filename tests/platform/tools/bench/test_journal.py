import json
from pathlib import Path


def test_a_journal_of_format_1_still_reports(kvgrid, tmp_path):
    (tmp_path / "journal.jsonl").write_bytes((Path(__file__).parent / "journal-1.jsonl").read_bytes())
    assert kvgrid("bench", "--report", ".")[0] == 0
    runs = json.loads((tmp_path / "report.json").read_text())["runs"]
    assert [(each["arm"], each["requests"]) for each in runs] == [("hbm", 4), ("nvme", 4)]
