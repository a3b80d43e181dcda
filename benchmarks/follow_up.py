"""The CPU time of a real gateway's process for a long chat: its first sight of it, and each turn after."""

import argparse
import secrets
import sysconfig
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from tokenizers import Tokenizer

from tests.e2e.harness import kvgrid_up
from tests.models import make_tiny_llama

_CHATS, _FOLLOW_UPS, _MESSAGE_CHARACTERS = 3, 5, 1700
_SMALLEST_MODEL = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}


def chat_of(tokenizer: Any, tokens: int) -> list[dict[str, str]]:
    """Python's own source, as in a coding agent's history, with the follow-up turns after its first `tokens`."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text(errors="replace") for file in files)[: 8 * tokens]
    end = tokenizer.encode(text).offsets[tokens][0] + 2 * _FOLLOW_UPS * _MESSAGE_CHARACTERS
    return [
        {"role": ("user", "assistant")[number % 2], "content": text[start : start + _MESSAGE_CHARACTERS]}
        for number, start in enumerate(range(0, end, _MESSAGE_CHARACTERS))
    ]


def measure(server: Any, messages: list[dict[str, str]]) -> None:
    (gateway,) = [process for process in server.descendants() if "Gateway" in " ".join(process.cmdline())]
    clock = ~gateway.pid << 3 | 2  # what clock_getcpuclockid returns
    before = time.clock_gettime(clock)
    time.sleep(10)
    idle_share = (time.clock_gettime(clock) - before) / 10

    def turn(count: int, salt: str) -> tuple[float, int]:
        began, before = time.monotonic(), time.clock_gettime(clock)
        answer = server.post(
            "/v1/chat/completions", {"messages": messages[:count], "max_tokens": 1, "cache_salt": salt}
        )
        used_s = time.clock_gettime(clock) - before - idle_share * (time.monotonic() - began)
        return used_s, answer["usage"]["prompt_tokens"]

    turn(1, "warm-up")
    counts = range(len(messages) - 2 * _FOLLOW_UPS, len(messages) + 1, 2)
    chats = [[turn(count, salt) for count in counts] for salt in [secrets.token_hex() for _ in range(_CHATS)]]
    first_s, later_s = median(chat[0][0] for chat in chats), median(s for chat in chats for s, _ in chat[1:])
    print(f"{chats[0][0][1]:,} tokens in {counts[0]} messages; the idle gateway's {idle_share:.1%} is taken off")
    print(f"first turn {first_s * 1000:.0f} ms, follow-up {later_s * 1000:.0f} ms: 1/{first_s / later_s:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        context = options.tokens * 5 // 4 + 10_000
        model = make_tiny_llama(Path(folder, "model"), max_position_embeddings=context, **_SMALLEST_MODEL)
        server = kvgrid_up(model, Path(folder, "cache"), engine_flags=[]).ready()
        try:
            measure(server, chat_of(Tokenizer.from_file(str(model / "tokenizer.json")), options.tokens))
        finally:
            server.stop()


if __name__ == "__main__":
    main()
