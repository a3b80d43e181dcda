import json

import pytest

from kvgrid.tools.admin.request_files import read_lines, read_one

CHAT = {"messages": [{"role": "user", "content": "Grüß dich\u2028und tschüss"}]}
LINES = [CHAT, {"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hello"}}]
TEXT = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)
SAVED = {
    "plain": TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "a bom on each line": TEXT.replace("\n", "\n\ufeff").encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "blank lines": ("\n \n" + TEXT.replace("\n", "\n\n")).rstrip().encode(),
    "a list": json.dumps(LINES).encode(),
    "an indented list": json.dumps(LINES, indent=2).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(line, indent=2) for line in LINES).encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_warm_up_file_reads_the_same_however_it_was_saved(tmp_path, way):
    (tmp_path / "f").write_bytes(SAVED[way])
    assert [entry.prompt for entry in read_lines(tmp_path / "f")] == [
        {"request": CHAT},
        {"request": {"prompt": "Hello"}, "path": "/v1/completions"},
    ]


def test_one_request_may_span_lines(tmp_path):
    (tmp_path / "f").write_text(json.dumps(CHAT, indent=2), "utf-8-sig")
    assert read_one(tmp_path / "f") == {"request": CHAT}


def test_a_command_for_one_request_takes_a_list_of_one_and_names_a_second(complaint, tmp_path):
    (tmp_path / "f").write_text(json.dumps([CHAT], indent=2))
    assert read_one(tmp_path / "f") == {"request": CHAT}
    (tmp_path / "f").write_text(TEXT)
    assert "holds a second request (line 2)" in complaint("cache", "explain", "f", "--url", "not even a url")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.encode() + b'\n{"prompt": ', "line 4 is not valid JSON"),
        (TEXT.encode() + b'["a"]', "line 3 must be an object"),
        (b'[\n{"prompt": "a"},\n{"role": "user"}\n]', "item 2 of the list on line 1 must be an object"),
        (b'{\n"prompt": "a",\n}', "line 3 is not valid JSON"),
        (b'{"prompt": "a"\n{"prompt": "b"}', "in the value that starts on line 1"),
        (b"[]", "holds no request"),
        (b'{"prompt": NaN}', "line 1 is not valid JSON"),
        (b'{"prompt": "\xe9t\xe9"}', "not text in UTF-8"),
        (b"\n\n", "holds no request"),
    ],
)
def test_a_bad_warm_up_file_is_named_before_anything_is_sent(complaint, tmp_path, content, cause):
    (tmp_path / "f").write_bytes(content)
    assert cause in complaint("cache", "warm", "f", "--url", "not even a url")
