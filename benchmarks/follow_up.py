"""The CPU time of a real gateway's process for a long chat: its first sight of it, and each turn after."""

import argparse
import secrets
import sysconfig
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from tests.e2e.harness import kvgrid_up
from tests.models import make_tiny_llama

_FOLLOW_UPS = 5
_MESSAGE_CHARACTERS = 1700
_SMALLEST_MODEL = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}


class Turn(NamedTuple):
    """One request of a chat, and the gateway's CPU time for it."""

    cpu_s: float
    prompt_tokens: int
    cached_tokens: int


def chat_of(tokenizer: Any, tokens: int, follow_ups: int = _FOLLOW_UPS) -> list[dict[str, str]]:
    """Python's own source, as in a coding agent's history, with the follow-up turns after its first `tokens`."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text(errors="replace") for file in files)[: 8 * tokens]
    end = tokenizer.encode(text).offsets[tokens][0] + 2 * follow_ups * _MESSAGE_CHARACTERS
    return [
        {"role": ("user", "assistant")[number % 2], "content": text[start : start + _MESSAGE_CHARACTERS]}
        for number, start in enumerate(range(0, end, _MESSAGE_CHARACTERS))
    ]


def measure(
    server: Any, messages: list[dict[str, str]], follow_ups: int = _FOLLOW_UPS, repeats: int = 3, idle_s: float = 10
) -> list[list[Turn]]:
    """Holds the chat `repeats` times, each under a new salt. Prints the medians, and returns the turns of each."""
    (gateway,) = [process for process in server.descendants() if "Gateway" in " ".join(process.cmdline())]
    clock = ~gateway.pid << 3 | 2  # what clock_getcpuclockid returns
    before = time.clock_gettime(clock)
    time.sleep(idle_s)
    idle_share = (time.clock_gettime(clock) - before) / idle_s

    def turn(count: int, salt: str) -> Turn:
        body = {"messages": messages[:count], "max_tokens": 1, "cache_salt": salt}
        began = time.monotonic()
        before = time.clock_gettime(clock)
        usage = server.post("/v1/chat/completions", body)["usage"]
        cpu_s = time.clock_gettime(clock) - before - idle_share * (time.monotonic() - began)
        return Turn(cpu_s, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])

    turn(1, "warm-up")
    counts = range(len(messages) - 2 * follow_ups, len(messages) + 1, 2)
    chats = [[turn(count, salt) for count in counts] for salt in [secrets.token_hex() for _ in range(repeats)]]
    first_s = median(chat[0].cpu_s for chat in chats)
    later_s = median(later.cpu_s for chat in chats for later in chat[1:])
    length = chats[0][0].prompt_tokens
    print(f"{length:,} tokens in {counts[0]} messages; the idle gateway's {idle_share:.1%} is taken off")
    print(f"first turn {first_s * 1000:.0f} ms, follow-up {later_s * 1000:.0f} ms: 1/{first_s / later_s:.1f}")
    return chats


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
