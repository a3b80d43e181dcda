"""Lets a long run go on after a failed check, so that it reports all that is wrong."""

import time
import traceback
from contextlib import contextmanager

import pytest

_MAX_SHOWN = 20
_MAX_CHARACTERS = 3000


class Findings:
    """It prints each one at once, so that a run which is interrupted has shown them too."""

    def __init__(self):
        self._found = []

    def add(self, finding):
        finding = f"{time.strftime('%T')} {finding[:_MAX_CHARACTERS]}"
        self._found.append(finding)
        if len(self._found) <= _MAX_SHOWN:
            print(f"FINDING {finding}", flush=True)

    @contextmanager
    def checking(self, what):
        """An error in the block becomes a finding, and ends only the block."""
        try:
            yield
        except (Exception, pytest.fail.Exception) as error:
            if "from pytest-timeout" in str(error):  # that must end the whole test
                raise
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/tests/" in frame.filename]
            places = ", ".join(f"{frame.name}:{frame.lineno}" for frame in frames[1:])
            self.add(f"{what} ({places}): {type(error).__name__}: {error}")

    def assert_none(self):
        assert not self._found, "\n".join([f"{len(self._found)} findings:", *self._found[:_MAX_SHOWN]])
