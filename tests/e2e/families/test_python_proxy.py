"""A cluster whose Serve runs its Python proxy still works, and says what that costs."""

import pytest

from tests.e2e.harness import tokens
from tests.support import wait_for

pytestmark = pytest.mark.e2e


def test_the_status_and_the_start_warn_of_the_python_proxy(grid):
    status = grid.status()
    assert status["proxy"] == "python"
    assert any("RAY_SERVE_ENABLE_HA_PROXY" in warning for warning in status["warnings"])
    assert "Python proxy" in grid.output
    assert "HAProxy cannot serve on --host 127.0.0.2" in grid.output


def test_a_stream_passes_the_python_proxy_and_stops_when_its_client_goes(grid):
    body = {"model": "sliding_window", "prompt": tokens(5), "ignore_eos": True, "stream": True}
    assert grid.http.post("/v1/completions", json=body | {"max_tokens": 4}).text.endswith("data: [DONE]\n\n")
    with grid.http.stream("POST", "/v1/completions", json=body | {"max_tokens": 1000, "n": 32}) as stream:
        assert next(stream.iter_lines()).startswith("data: {")
    wait_for(lambda: not grid.busy(), 20)
