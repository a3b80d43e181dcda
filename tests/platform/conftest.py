import sys

import pytest

from kvgrid import cli
from tests.fake_server import FakeServer


@pytest.fixture
def kvgrid(monkeypatch, tmp_path, capsys):
    """Runs the command in this process and in `tmp_path`. Returns its exit status or message, and what it printed."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvgrid", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            cli.main()
        return raised.value.code, capsys.readouterr().out

    return run


@pytest.fixture
def complaint(kvgrid):
    def run(*arguments):
        message, _ = kvgrid(*arguments)
        assert len(message.splitlines()) == 1
        return message

    return run


@pytest.fixture
def fake_server():
    server = FakeServer()
    yield server
    server.close()
