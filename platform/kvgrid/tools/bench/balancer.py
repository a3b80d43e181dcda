"""The load balancer in front of the plain vLLM servers of an arm."""

from dataclasses import dataclass
from itertools import cycle

from kvgrid.tools.traces.request import Request, blocks_covering

_MAX_CONTINUATIONS = 16
"""If more requests than this continue from one prompt's end, it is a shared preamble, and not a conversation."""
_END_BLOCKS = 2
"""A prompt's last block may be partial, and differ in the next turn. So the block before it marks the end too."""


@dataclass(slots=True)
class _PromptEnd:
    """Records where a prompt was sent, and how many requests have continued from one of its last blocks."""

    server: int
    continuations: int = 0


class Balancer:
    """Spreads requests over servers as a good sticky load balancer would, so that the baseline is a fair one."""

    def __init__(self, servers: int) -> None:
        self._servers = servers
        self._round_robin = cycle(range(servers))
        self._server_by_session: dict[str, int] = {}
        self._end_by_block: dict[int, _PromptEnd] = {}

    def choose(self, request: Request, reused_tokens: int) -> int:
        """A new conversation goes to the next server in turn, and stays there.

        `reused_tokens` is the length of the prefix that an earlier request had too.
        """
        if self._servers == 1:
            return 0
        if request.session is None:
            return self._choose_by_prefix(request, reused_tokens)
        if request.session not in self._server_by_session:
            self._server_by_session[request.session] = next(self._round_robin)
        return self._server_by_session[request.session]

    def _choose_by_prefix(self, request: Request, reused_tokens: int) -> int:
        blocks = request.blocks.tolist()
        reused_blocks = blocks_covering(reused_tokens, request.block_tokens)
        continued = self._end_by_block.get(blocks[reused_blocks - 1]) if reused_blocks else None
        if continued is not None and continued.continuations < _MAX_CONTINUATIONS:
            continued.continuations += 1
            server = continued.server
        else:
            server = next(self._round_robin)
        new_blocks = blocks[reused_blocks:]
        for block in new_blocks[-_END_BLOCKS:]:
            self._end_by_block[block] = _PromptEnd(server)
        return server
