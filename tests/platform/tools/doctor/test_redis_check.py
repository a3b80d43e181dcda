"""`doctor` uses a real Redis as kvgrid would."""

import socket
from pathlib import Path

import pytest
from redis import Redis

from kvgrid.tools.doctor.redis_check import ACL_RULES, check_redis
from kvgrid.tools.up.processes import free_port
from tests.cache.index.test_released_format import RELEASED_ACL
from tests.support import RedisServer


@pytest.fixture
def client(redis_server):
    with Redis.from_url(redis_server.url) as client:
        yield client


@pytest.fixture
def check_user(redis_server, client):
    def check(*rules):
        client.execute_command("ACL", "SETUSER", "user", "reset", "on", ">hunter2", *rules)
        finding = check_redis(f"unix://user:hunter2@{redis_server.socket}?db=1")
        assert "hunter2" not in str(finding)
        return finding

    return check


def test_the_acl_that_the_docs_give_is_enough_and_no_key_is_left(check_user, client):
    assert check_user(*ACL_RULES.split()).status == "ok"
    assert client.info("keyspace") == {}
    docs = (Path(__file__).parents[4] / "docs/redis.md").read_text()
    assert ACL_RULES in " ".join(docs.split())


def test_an_acl_that_was_written_for_the_release_holds_the_index(check_user, client):
    finding = check_user("~kvgrid:1:kvgrid:*", *RELEASED_ACL.split())
    assert finding.status == "warning" and "can hold the index, but not stored responses" in finding.message
    assert client.info("keyspace") == {}


def test_a_path_that_is_no_database_is_a_warning(short_path):
    port = free_port()
    server = RedisServer(short_path, "--bind", "127.0.0.1", "--port", str(port))
    try:
        finding = check_redis(f"redis://127.0.0.1:{port}/main")
    finally:
        server.stop()
    assert finding.status == "warning" and "not a database's number" in finding.message


def test_each_command_that_an_acl_lacks_is_named(check_user):
    for command in [rule.removeprefix("+") for rule in ACL_RULES.split()[1:]]:
        finding = check_user(*ACL_RULES.split(), f"-{command}")
        assert finding.status != "ok", command
        assert command.split("|")[0] in (finding.fix if command == "info" else finding.message).lower(), finding


@pytest.mark.parametrize(
    ("rules", "status", "cause"),
    [("~* -@transaction", "failure", "'multi'"), ("~* -@scripting", "warning", "script"), ("~a:*", "failure", "key")],
)
def test_a_narrow_acl_is_told_what_it_needs(check_user, rules, status, cause):
    finding = check_user("+@all", *rules.split())
    assert (finding.status, cause in finding.message, finding.fix.endswith(ACL_RULES)) == (status, True, True), finding


def test_options_that_kvgrid_overrides_are_named(redis_server):
    finding = check_redis(f"{redis_server.url}?protocol=3&decode_responses=True")
    assert finding.status == "ok" and finding.message.endswith("in place of protocol and decode_responses.")


def test_a_replica_fails_also_if_info_is_not_allowed(check_user, client):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        client.replicaof(*unanswered.getsockname())
        finding = check_user("~*", "+@all", "-info")
    assert finding.status == "failure" and "read-only replica" in finding.message


def test_cluster_mode_fails_also_if_info_is_not_there(short_path):
    bus = ["--bind", "127.0.0.1", "--cluster-port", str(free_port())]
    server = RedisServer(short_path, "--cluster-enabled", "yes", *bus, "--rename-command", "INFO", "")
    try:
        finding = check_redis(server.url)
    finally:
        server.stop()
    assert finding.status == "failure" and "cluster mode" in finding.message


def test_a_full_redis_fails_and_one_that_has_evicted_is_a_warning(redis_server, client):
    client.set("victim", 1, ex=60)
    client.config_set("maxmemory-policy", "volatile-lru")
    client.config_set("maxmemory", 1)
    assert check_redis(redis_server.url)[1::2] == ("failure", "Give it more memory.")
    client.config_set("maxmemory", 0)
    assert check_redis(redis_server.url)[1::2] == ("warning", "Give it more memory.")
