import pytest

from tests.e2e.harness import tokens
from tests.e2e.one_node.conftest import KEYS
from tests.e2e.usage import Team, request_lines, usage_of
from tests.support import wait_for

pytestmark = pytest.mark.e2e


def test_a_tenants_usage_and_log_lines_agree_with_its_answers_on_every_api(grid):
    partner = Team(grid.url, KEYS["partner"])
    before = usage_of(grid)
    partner.ask_every_api(seed="usage")
    assert partner.http.post("/v1/completions", json={"prompt": tokens(5), "max_tokens": -1}).status_code == 400
    partner.post("/tokenize", {"prompt": "not charged"})
    assert partner.stated["cached_tokens"]

    wait_for(lambda: partner.stated_by_id.keys() <= request_lines(grid.run_directory).keys())
    expected = before["partner"] + partner.stated
    assert usage_of(grid) == before | {"partner": expected}  # and nothing for acme, whose cache it shares
    assert usage_of(partner) == {"partner": expected}
    lines = request_lines(grid.run_directory)
    replicas = grid.replicas()
    for request_id, stated in partner.stated_by_id.items():
        line = lines[request_id]
        assert (line["tenant"], line["model"], line["replica"] in replicas) == ("partner", "tiny", True)
        assert all(line[name] == stated[name] for name in ("prompt_tokens", "cached_tokens", "output_tokens"))
