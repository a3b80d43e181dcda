import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvgrid.tools.up.haproxy import CONNECTIONS_VARIABLE, haproxy_environment


@pytest.mark.parametrize("gateways", [2, 100])
def test_a_connection_kept_alive_is_answered_after_every_gateway_was_replaced(gateways, short_path):
    command = [sys.executable, Path(__file__).with_name("replace_gateways.py"), str(gateways)]
    environment = os.environ | haproxy_environment(short_path) | {CONNECTIONS_VARIABLE: "100"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["fallback", "new"], result.stderr


@pytest.mark.long
def test_a_silent_upload_loses_its_connection_and_a_client_that_waits_does_not(short_path):
    command = [sys.executable, Path(__file__).with_name("silent_clients.py")]
    environment = os.environ | haproxy_environment(short_path) | {CONNECTIONS_VARIABLE: "100"}
    assert int(environment["RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S"]) <= 60
    environment["RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S"] = "1"
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["closed after 408", "first second"], result.stderr
