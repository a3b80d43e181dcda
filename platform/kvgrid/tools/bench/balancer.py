"""Spreads requests over plain servers as a good sticky load balancer would, so that the baseline is a fair one."""

from itertools import cycle

from kvgrid.tools.traces.request import Request

_MAX_FOLLOWERS = 16
"""The end of a prompt that more requests than this carry on from is a shared preamble, and not a conversation."""


class Balancer:
    def __init__(self, servers: int) -> None:
        self._servers, self._in_turn = servers, cycle(range(servers))
        self._sessions: dict[str, int] = {}
        self._ends: dict[int, tuple[int, int]] = {}
        """By one of the last blocks that a prompt brought: its server, and how many have carried on from it."""

    def choose(self, request: Request, reused_tokens: int) -> int:
        """A new conversation goes to the next server in turn, and stays there."""
        if self._servers == 1:
            return 0
        if request.session is not None:
            if request.session not in self._sessions:
                self._sessions[request.session] = next(self._in_turn)
            return self._sessions[request.session]
        blocks, seen = request.blocks.tolist(), -(-reused_tokens // request.block_tokens)
        server, followers = self._ends.get(blocks[seen - 1], (0, _MAX_FOLLOWERS)) if seen else (0, _MAX_FOLLOWERS)
        if followers < _MAX_FOLLOWERS:
            self._ends[blocks[seen - 1]] = server, followers + 1
        else:
            server = next(self._in_turn)
        self._ends.update(dict.fromkeys(blocks[seen:][-2:], (server, 0)))  # the very last may be partial, and change
        return server
