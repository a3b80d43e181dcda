import pytest

from kvgrid.config.settings import Settings
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.waiting_room import WaitingRoom


def test_one_tenants_queue_is_not_anothers_and_a_forgotten_permit_frees_itself():
    room = WaitingRoom(2)
    permits = [room.enter("a"), room.enter("a"), room.enter("b")]
    with pytest.raises(Refusal) as refusal:
        room.enter("a")
    assert (refusal.value.status, refusal.value.response().headers["retry-after"]) == (429, "1")
    permits[0].release()
    del permits[1]
    assert len(room) == 1


def test_a_new_limit_counts_the_requests_that_are_already_waiting():
    room = WaitingRoom(1)
    permits = [room.enter("a")]
    room.configure(Settings.parse({"models": [{"model": "m"}], "limits": {"queued_requests": 2}}))
    permits.append(room.enter("a"))
    with pytest.raises(Refusal, match="2 of your requests"):
        room.enter("a")
