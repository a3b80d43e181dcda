import pytest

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
