"""Tokenises a text piece by piece, so that the pieces of earlier turns need no work.

A Hugging Face tokenizer first cuts the raw text at its added tokens, and treats what lies between them in isolation.
So where such a token is certain to be matched, the ids of the whole are the ids before it and the ids from it on.
"""

import json
import re
from array import array
from collections.abc import Collection
from itertools import groupby, pairwise
from typing import Any

from tokenizers import Tokenizer

from kvgrid.engine.token_cache import Memo

_SHORTEST_PIECE = 1024
"""In characters. Each piece costs a lookup and an entry."""


class PieceTokenizer:
    def __init__(self, tokenizer: Tokenizer, markers: Collection[str]) -> None:
        self._tokenizer, self._marker = tokenizer, re.compile(_any_of(sorted(markers)))

    @classmethod
    def of(cls, original: Tokenizer) -> "PieceTokenizer | None":
        """None if there is no place where this tokenizer is sure to cut."""
        described = json.loads(serialised := original.to_str())
        markers = _markers(described["added_tokens"])
        if not markers or original.encode_special_tokens or described["model"].get("dropout"):
            return None
        own = Tokenizer.from_str(serialised)  # Transformers changes the original's truncation with each call
        own.no_truncation()
        own.no_padding()
        return cls(own, markers)

    def encode(self, text: str, memo: Memo) -> list[int]:
        """Equals the tokenizer's `encode(text, add_special_tokens=False)`."""
        cuts = [0]
        while marker := self._marker.search(text, cuts[-1] + _SHORTEST_PIECE):
            cuts.append(marker.start())
        pieces = [text[start:end] for start, end in pairwise([*cuts, len(text)])]
        keys = [memo.key(b"text", piece.encode()) for piece in pieces]
        known = {key: ids for key in keys if (ids := memo.get(key)) is not None}
        new = {key: piece for key, piece in zip(keys, pieces, strict=True) if key not in known}
        encodings = self._tokenizer.encode_batch_fast(list(new.values()), add_special_tokens=False)
        for key, encoding in zip(new, encodings, strict=True):
            known[key] = array("I", encoding.ids).tobytes()
            memo.put(key, known[key])
        return array("I", b"".join(known[key] for key in keys)).tolist()


def _markers(added_tokens: list[dict[str, Any]]) -> list[str]:
    """The added tokens at whose start the tokenizer always cuts, whatever comes before."""
    raw = [token for token in added_tokens if not token["normalized"]]
    looking_back = [token["content"] for token in raw if token["lstrip"] or token["single_word"]]
    # A token that starts earlier wins. One that could run into a marker ends with its start, or contains it.
    tails = {token["content"][start:] for token in raw for start in range(1, len(token["content"]))}
    inner = "\0".join(token["content"][1:] for token in raw)
    return [
        text
        for text in (token["content"] for token in raw)
        if text.startswith(("<", "["))  # a space could be stripped by the token before, and a letter could undo it
        and not any(other.startswith(text) or text.startswith(other) for other in looking_back)
        and not any(text[:end] in tails for end in range(1, len(text)))
        and text not in inner
    ]


def _any_of(texts: list[str]) -> str:
    """A pattern shaped as a tree, since `re` tries alternatives one by one, and there can be thousands."""
    if not texts[0]:
        return ""
    branches = [
        re.escape(first) + _any_of([text[1:] for text in group]) for first, group in groupby(texts, lambda t: t[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
