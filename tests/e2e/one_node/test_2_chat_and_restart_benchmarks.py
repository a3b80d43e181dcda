"""Tiny runs of the benchmarks that need one server."""

from contextlib import contextmanager
from itertools import pairwise

import pytest
from tokenizers import Tokenizer

from benchmarks import follow_up, restart
from tests.e2e.harness import tiers, tokens

pytestmark = pytest.mark.e2e


def test_benchmark_follow_up(grid, tiny_model):
    messages = follow_up.chat_of(Tokenizer.from_file(str(tiny_model / "tokenizer.json")), tokens=600, follow_ups=1)
    chats = follow_up.measure(grid, messages, follow_ups=1, repeats=2, idle_s=0.2)
    assert [len(chat) for chat in chats] == [2, 2]
    for chat in chats:
        assert chat[0].prompt_tokens >= 600
        assert chat[0].cached_tokens == 0
        for earlier, later in pairwise(chat):
            assert 512 <= later.cached_tokens <= earlier.prompt_tokens < later.prompt_tokens


def test_benchmark_restart(grid):
    """Emptying HBM and DRAM stands in for the restart, which test_9_restart.py makes."""

    @contextmanager
    def start():
        yield grid
        grid.clear("hbm", "dram")

    cold, warm = restart.measure(start, "tiny", tokens(520))
    assert cold.answer["kvgrid"]["cached"] == tiers()
    assert warm.answer["kvgrid"]["cached"] == tiers(disk=512)
    assert warm.gap_to(cold) < 1e-3
