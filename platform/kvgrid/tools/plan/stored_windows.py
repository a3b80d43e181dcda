"""Counts how much of a trace's working set the layers with a window or a recurrent state store."""

from collections.abc import Hashable

from kvgrid.tools.traces.request import Request, blocks_covering


class StoredWindows:
    """Collects the distinct tokens that lie within one window before the end of a prompt or of a hit.

    It counts in whole chunks. If the size of a chunk is not known, it counts in the trace's blocks.
    """

    def __init__(self, window_tokens: int, chunk_tokens: int | None) -> None:
        self._window_tokens = window_tokens
        self._chunk_tokens = chunk_tokens
        self._stored: set[Hashable] = set()

    def add(self, request: Request, end_token: int) -> None:
        if self._chunk_tokens is None:
            self._add_blocks(request, end_token)
        else:
            self._add_chunks(request, end_token, self._chunk_tokens)

    def tokens(self, block_tokens: int) -> int:
        return len(self._stored) * (self._chunk_tokens or block_tokens)

    def _add_blocks(self, request: Request, end_token: int) -> None:
        first_block = max(0, end_token - self._window_tokens) // request.block_tokens
        end_block = blocks_covering(end_token, request.block_tokens)
        self._stored.update(request.blocks[first_block:end_block].tolist())

    def _add_chunks(self, request: Request, end_token: int, chunk_tokens: int) -> None:
        """A chunk is identified by its depth, and by the trace's block that holds its last token."""
        identified_tokens = request.tokens_in(len(request.blocks))
        end_depth = min(end_token, identified_tokens) // chunk_tokens
        first_depth = max(0, end_depth - blocks_covering(self._window_tokens, chunk_tokens))
        for depth in range(first_depth, end_depth):
            last_token = (depth + 1) * chunk_tokens - 1
            self._stored.add((depth, int(request.blocks[last_token // request.block_tokens])))
