from kvgrid.tools.bench.balancer import Balancer
from kvgrid.tools.traces.request import Request, chained_ids
from kvgrid.tools.traces.reuse import ReuseTracker


def test_plain_servers_keep_their_conversations_and_share_a_common_preamble():
    balancer = Balancer(4)
    reuse = ReuseTracker()

    def choose(conversation, turn):
        request = Request(64 * (8 + 3 * turn), 1, chained_ids([0] * 5 + [conversation + 1] * (3 + 3 * turn), 0), 64)
        return balancer.choose(request, reuse.add(request))

    assert [choose(conversation, turn) for turn in range(3) for conversation in range(7)] == [0, 1, 2, 3, 0, 1, 2] * 3
