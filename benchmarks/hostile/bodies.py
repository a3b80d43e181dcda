"""The hostile bodies, in the form that each route takes. They are made piece by piece, as they are sent."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvgrid.paced.words import WORDS

MIB = 1 << 20
MODEL_ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/responses/input_tokens"),
    *("/v1/messages", "/v1/messages/count_tokens", "/v1/embeddings", "/tokenize", "/detokenize"),
)
ADMIN_ROUTES = tuple(f"/cache/{name}" for name in ("explain", "warm", "pin", "unpin", "evict", "clear", "drain"))
PARAGRAPH = ("".join(WORDS) * 8).encode()
PARAGRAPH_TOKENS = 8 * len(WORDS)
_MESSAGE = b'{"role": "user", "content": "%s"}, ' % PARAGRAPH
_LIST_NAMES = {
    "/v1/completions": b"prompt",
    "/v1/responses": b"input",
    "/v1/responses/input_tokens": b"input",
    "/v1/embeddings": b"input",
    "/detokenize": b"tokens",
}


class Body(NamedTuple):
    """`start`, then `unit` so many times, then `end`."""

    start: bytes
    unit: bytes = b" "
    repeats: int = 0
    end: bytes = b""

    @property
    def size(self) -> int:
        return len(self.start) + len(self.unit) * self.repeats + len(self.end)

    def pieces(self) -> Iterator[bytes]:
        yield self.start
        per_piece = max(1, MIB // 4 // len(self.unit))
        whole_pieces, rest = divmod(self.repeats, per_piece)
        piece = self.unit * per_piece
        for _ in range(whole_pieces):
            yield piece
        yield self.unit * rest + self.end


class Hostile(NamedTuple):
    """One kind of bad body at one size."""

    members: Callable[[str, int], Body]
    """Makes the members of the JSON object, for a route and a size."""
    size: int

    def body(self, route: str, model: str) -> Body:
        members = self.members(route, self.size)
        start = b'{"model": "%s", "max_tokens": 1, %s' % (model.encode(), members.start)
        end = members.end + b"}"
        if route in ADMIN_ROUTES:
            start = b'{"request": ' + start
            end += b', "ttl": 1}' if route == "/cache/pin" else b"}"
        return members._replace(start=start, end=end)


def _list_of(route: str, unit: bytes, repeats: int) -> Body:
    name = _LIST_NAMES.get(route, b"messages")
    return Body(b'"%s": [' % name, unit, repeats - 1, unit.rstrip(b", ") + b"]")


def malformed_messages(route: str, count: int) -> Body:
    return _list_of(route, b'{"role": 12345}, ', count)


def chat(route: str, size: int) -> Body:
    if route in ("/v1/completions", "/v1/embeddings", "/detokenize"):
        return Body(b'"%s": "' % _LIST_NAMES[route], PARAGRAPH, size // len(PARAGRAPH), b'"')
    return _list_of(route, _MESSAGE, size // len(_MESSAGE))


def token_ids(route: str, size: int) -> Body:
    if route in ADMIN_ROUTES:
        route = "/v1/completions"
    return _list_of(route, b"12345,", size // len(b"12345,"))


def empty_lists(route: str, size: int) -> Body:
    return Body(b'"metadata": [', b"[],", size // len(b"[],"), b"[]]")


def depth_behind_a_duplicate_key(route: str, depth: int) -> Body:
    valid = chat(route, len(_MESSAGE))
    return Body(b"".join(valid.pieces()) + b', "x": ', b"[", depth, b"]" * depth + b', "x": 1')


HOSTILE = {
    "60,000 malformed messages": Hostile(malformed_messages, 60_000),
    "40,000 malformed messages": Hostile(malformed_messages, 40_000),
    "4 MiB of chat": Hostile(chat, 4 * MIB),
    "1.5 MiB of chat": Hostile(chat, 3 * MIB // 2),
    "60 MiB of token ids": Hostile(token_ids, 60 * MIB),
    "2 MiB of token ids": Hostile(token_ids, 2 * MIB),
    "6 MiB of empty lists": Hostile(empty_lists, 6 * MIB),
    "500 levels behind a duplicate key": Hostile(depth_behind_a_duplicate_key, 500),
}
"""The smaller size of a kind passes the gateway's limits, so that vLLM must refuse it."""
