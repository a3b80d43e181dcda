"""Tokenises a text piece by piece, so that the pieces of earlier turns need no work.

A Hugging Face tokenizer first cuts the raw text at its added tokens, and treats what lies between them in isolation.
So where such a token is certain to be matched, the ids of the whole are the ids before it and the ids from it on.
Such a token is called a marker here.
"""

import json
import re
from array import array
from collections.abc import Collection
from itertools import groupby, pairwise
from typing import TypedDict

from tokenizers import Tokenizer

from kvgrid.engine.token_cache import Memo

_MIN_PIECE_CHARACTERS = 1024
"""Each piece costs a lookup and an entry."""


class _AddedToken(TypedDict):
    """The members that matter here of an entry of `added_tokens` in a tokenizer.json."""

    content: str
    normalized: bool
    lstrip: bool
    single_word: bool


class PieceTokenizer:
    """Cuts a text at markers, and tokenises only the pieces that a memo lacks. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, markers: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._marker = re.compile(_any_of(sorted(markers)))

    @classmethod
    def of(cls, original: Tokenizer) -> "PieceTokenizer | None":
        """None if there is no place where this tokenizer is sure to cut, or if it is random."""
        serialised = original.to_str()
        described = json.loads(serialised)
        markers = _markers(described["added_tokens"])
        if not markers or original.encode_special_tokens or described["model"].get("dropout"):
            return None
        own_copy = Tokenizer.from_str(serialised)  # Transformers changes the original's truncation with each call
        own_copy.no_truncation()
        own_copy.no_padding()
        return cls(own_copy, markers)

    def encode(self, text: str, memo: Memo) -> list[int]:
        """Equals the tokenizer's `encode(text, add_special_tokens=False)`."""
        pieces = self._cut(text)
        keys = [memo.key(b"text", piece.encode()) for piece in pieces]
        packed_ids: dict[bytes, bytes] = {}
        new_pieces: dict[bytes, str] = {}
        for key, piece in zip(keys, pieces, strict=True):
            remembered = memo.get(key)
            if remembered is None:
                new_pieces[key] = piece
            else:
                packed_ids[key] = remembered
        encodings = self._tokenizer.encode_batch_fast(list(new_pieces.values()), add_special_tokens=False)
        for key, encoding in zip(new_pieces, encodings, strict=True):
            packed_ids[key] = array("I", encoding.ids).tobytes()
            memo.put(key, packed_ids[key])
        return array("I", b"".join(packed_ids[key] for key in keys)).tolist()

    def _cut(self, text: str) -> list[str]:
        cuts = [0]
        while marker := self._marker.search(text, cuts[-1] + _MIN_PIECE_CHARACTERS):
            cuts.append(marker.start())
        cuts.append(len(text))
        return [text[start:end] for start, end in pairwise(cuts)]


def _markers(added_tokens: list[_AddedToken]) -> list[str]:
    """The added tokens at whose start the tokenizer always cuts, whatever comes before."""
    raw_tokens = [token for token in added_tokens if not token["normalized"]]
    texts = [token["content"] for token in raw_tokens]
    looking_back = [token["content"] for token in raw_tokens if token["lstrip"] or token["single_word"]]
    tails = {text[start:] for text in texts for start in range(1, len(text))}
    without_first_characters = "\0".join(text[1:] for text in texts)

    def is_marker(text: str) -> bool:
        # A space could be stripped by the token before, and a letter could undo that token's match.
        if not text.startswith(("<", "[")):
            return False
        if any(other.startswith(text) or text.startswith(other) for other in looking_back):
            return False
        # A token that starts earlier wins. One that could run into a marker ends with its start, or contains it.
        if any(text[:end] in tails for end in range(1, len(text))):
            return False
        return text not in without_first_characters

    return [text for text in texts if is_marker(text)]


def _any_of(sorted_texts: list[str]) -> str:
    """A pattern shaped as a tree, since `re` tries alternatives one by one, and there can be thousands."""
    if not sorted_texts[0]:  # one text ends here, and only the start of a match matters
        return ""
    branches = []
    for first_character, texts in groupby(sorted_texts, key=lambda text: text[0]):
        rests = [text[1:] for text in texts]
        branches.append(re.escape(first_character) + _any_of(rests))
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
