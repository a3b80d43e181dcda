from kvgrid_cache.policy.ghosts import Ghosts
from tests.support import keys_of


def test_keys_that_are_added_together_are_remembered_and_no_others():
    ghosts = Ghosts()
    keys = keys_of("ghosts", 20)
    ghosts.add_joined(b"".join(keys[:10]))
    assert [key in ghosts for key in keys] == [True] * 10 + [False] * 10
