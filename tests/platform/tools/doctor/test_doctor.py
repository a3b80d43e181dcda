import json
import os
import re
import shutil
import socket
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, requires, version
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from redis import Redis

from kvgrid.tools.doctor import config_checks, hardware, network, proxy_check, redis_check
from kvgrid.tools.examples import configs_directory
from kvgrid.tools.up import cuda_driver
from kvgrid.tools.up.processes import free_port
from kvgrid_cache.disk import format as disk_format
from kvgrid_cache.disk.slot_file import SlotFile, claim_directory
from kvgrid_cache.shard.default_budgets import Memory
from tests.support import RedisServer

MIB = 1 << 20
GIB = 1 << 30
SMALL = ["--cache-dir", "cache", "--dram", "8MiB", "--disk", "8MiB"]
PASSWORD = "hunter2"


@pytest.fixture(autouse=True)
def no_ray_cluster(monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))


@pytest.fixture
def doctor(kvgrid, monkeypatch, tmp_path):
    """Returns each check's last finding as one line. It first asserts what must be true of every report."""
    monkeypatch.setattr(network, "RDMA_DEVICES", tmp_path / "infiniband")
    monkeypatch.setattr(network, "VERBS_DEVICES", tmp_path)
    monkeypatch.setattr(config_checks, "ask_parser", lambda questions: [[] for _ in questions])
    for variable in ("UCX_TLS", "UCX_NET_DEVICES"):
        monkeypatch.delenv(variable, raising=False)

    def run(*options, **config):
        if config:
            (tmp_path / "c.yaml").write_text(json.dumps(config))
        status, printed = kvgrid("doctor", "--json", *SMALL, *options, *(["c.yaml"] if config else []))
        report = json.loads(printed)
        findings = report["findings"]
        assert status == (report["status"] == "failure") == any(each["status"] == "failure" for each in findings)
        assert all(bool(each["fix"]) == (each["status"] != "ok") for each in findings)
        assert PASSWORD not in printed
        return {each["check"]: f"{each['status']}: {each['message']} {each['fix']}" for each in findings}

    return run


@pytest.fixture
def free_space(monkeypatch):
    return lambda free: monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free, total=GIB))


@pytest.fixture
def rdma_port(tmp_path):
    def add(state):
        (tmp_path / "infiniband/mlx5_0/ports/1").mkdir(parents=True, exist_ok=True)
        (tmp_path / "infiniband/mlx5_0/ports/1/state").write_text(f"{state}\n")
        (tmp_path / "uverbs0").touch()

    return add


def test_a_good_machine_passes_with_nothing_created_and_nothing_heavy_imported(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "kvgrid", "doctor", *SMALL]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | {"HOME": str(tmp_path)}, capture_output=True)
    assert result.returncode == 0, result.stdout
    assert b"0 failure(s)" in result.stdout
    assert not list(tmp_path.iterdir())
    assert not re.findall(rb"\| +(vllm|torch|ray|nixl)$", result.stderr, re.MULTILINE)


def test_the_text_gives_a_fix_under_its_finding(kvgrid):
    status, printed = kvgrid("doctor", *SMALL, "--dram", "1PiB")
    assert status == 1
    assert re.search(r"^failure +shm .*1 PiB.*\n +Fix: Lower cache.dram", printed, re.MULTILINE)


@pytest.mark.parametrize(
    ("options", "check", "expected"),
    [
        (["absent.yaml"], "config", "failure: Cannot read absent.yaml"),
        (["--disk", "plenty"], "config", "failure: .*'plenty' is not a size"),
        (["--redis-url", f"redis://:{PASSWORD}/x@127.0.0.1"], "config", "failure: .*redis_url"),
        (["--redis-url", f"redis://:[{PASSWORD}]@127.0.0.1:1"], "config", "failure: .*redis_url"),
        (["--model", "./absent"], "model", "failure: .*does not exist"),
        (["--model", "."], "model", "failure: .*has no config.json"),
        (["--model", "org/model"], "model", "ok: .*not looked up"),
        (["--cache-dir", "/dev/null/cache"], "cache_dir", "failure: .*Not a directory"),
        (["--cache-dir", "/dev/null/cache", "--disk", "0"], "cache_dir", "ok"),
    ],
)
def test_an_option_is_judged(doctor, options, check, expected):
    assert re.match(expected, doctor(*options)[check])


def test_a_tenants_missing_key_is_found(doctor):
    found = doctor(tenants={"a": {"api_keys_env": "KVT_UNSET"}})["keys"]
    assert found.startswith("failure: tenants.a.api_keys_env")


def test_a_key_that_the_configs_own_variables_supply_is_found(doctor):
    arguments = {"tenants": {"a": {"api_keys_env": "KVT_UNSET"}}, "admin_key": "admin"}
    application = {"import_path": "kvgrid.app:build", "args": arguments}
    assert "keys" in doctor(applications=[application])
    assert "keys" not in doctor(applications=[application | {"runtime_env": {"env_vars": {"KVT_UNSET": "key"}}}])


def test_a_record_directory_is_tried(doctor):
    assert doctor(record_dir="traces")["record_dir"].startswith("ok")
    assert doctor(record_dir="/dev/null/traces")["record_dir"].startswith("failure")


@pytest.mark.parametrize(
    ("package", "installed", "transport", "expected"),
    [
        ("vllm", "0.36.1", "ray", "failure: 0.36.1 is not supported. pip install 'vllm"),
        ("vllm", None, "ray", "failure: Not installed"),
        ("ray", "2.9.0", "ray", "failure: 2.9.0 is not supported. pip install 'ray[serve]"),
        ("nixl", None, "ray", "ok"),
        ("nixl", None, "tcp", "ok"),
        ("nixl", None, "auto", "warning"),
        ("nixl", None, "nixl", "failure: Not installed. pip install 'nixl=="),
        ("nixl", "0.1", "nixl", "warning"),
    ],
)
def test_a_version_is_judged(doctor, monkeypatch, package, installed, transport, expected):
    def pretend(name):
        if name == package and installed is None:
            raise PackageNotFoundError(name)
        return installed if name == package else version(name)

    monkeypatch.setattr("kvgrid.tools.doctor.versions.version", pretend)
    monkeypatch.setattr("kvgrid.engine.environment.version", pretend)
    assert doctor(cache={"transport": transport})[package].startswith(expected)


@pytest.mark.parametrize(
    ("present", "model", "status"),
    [
        (0, {"device": "cpu"}, "ok"),
        (0, {}, "warning"),
        (0, {"device": "cuda"}, "failure"),
        (0, {"device": "cuda", "node_selector": {"kind": "gpu"}}, "warning"),
        (4, {"replicas": 2, "engine_args": {"tensor_parallel_size": 2}}, "ok"),
        (1, {"replicas": 4, "gpu_fraction": 0.25}, "ok"),
        (1, {"replicas": 5, "gpu_fraction": 0.25}, "failure"),
        (3, {"replicas": 2, "engine_args": {"tensor_parallel_size": 2}}, "failure"),
    ],
)
def test_too_few_gpus_fail_unless_other_nodes_may_have_them(doctor, monkeypatch, present, model, status):
    monkeypatch.setattr(hardware, "visible_gpus", lambda: ["0"] * present)
    assert doctor(models=[{"model": "m", **model}])["gpu"].startswith(status)


@pytest.fixture
def gpu_machine(monkeypatch):
    """One GPU, a PyTorch for CUDA 13.2, and a driver library that gives the version number passed in."""

    def install(number):
        def get_version(reference):
            reference._obj.value = number
            return 0

        def load(name):
            if number is None:
                raise OSError(name)
            return SimpleNamespace(cuDriverGetVersion=get_version)

        monkeypatch.setattr(cuda_driver.ctypes, "CDLL", load)
        monkeypatch.setattr(cuda_driver, "torch_cuda", lambda: cuda_driver.CudaVersion(13, 2))
        monkeypatch.setattr(hardware, "visible_gpus", lambda: ["0"])
        monkeypatch.setattr("kvgrid.tools.up.preflight.visible_gpus", lambda: ["0"])

    return install


@pytest.mark.parametrize(
    ("number", "expected"),
    [
        (13020, "ok: It supports CUDA 13.2"),
        (14000, "ok: It supports CUDA 14.0"),
        (13000, "warning: It supports CUDA 13.0"),
        (12080, "failure: The NVIDIA driver supports CUDA 12.8, and PyTorch was built for 13.2"),
        (None, "failure: .*libcuda.so.1 cannot be loaded.*LD_LIBRARY_PATH"),
    ],
)
def test_the_driver_must_support_pytorchs_cuda(doctor, gpu_machine, number, expected):
    gpu_machine(number)
    assert re.match(expected, doctor()["driver"])
    assert "driver" not in doctor(models=[{"model": "m", "device": "cpu"}])


def test_kvgrid_up_refuses_an_old_driver_at_once(complaint, gpu_machine):
    gpu_machine(12040)
    assert "supports CUDA 12.4" in complaint("up", *SMALL, "--port", free_port(), "--model", "./absent")


def test_pytorchs_cuda_is_the_one_that_its_wheel_names():
    requirements = " ".join(requires("torch"))
    assert f"-cu{cuda_driver.torch_cuda().major}" in requirements


def test_a_gpu_needs_a_c_compiler(doctor, gpu_machine, monkeypatch):
    gpu_machine(13020)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert doctor()["compiler"].startswith("failure")
    monkeypatch.setenv("CC", sys.executable)
    assert doctor()["compiler"].startswith("ok")


def test_the_arena_must_fit_in_the_cgroup(doctor, monkeypatch):
    assert doctor()["memory"].startswith("ok")
    monkeypatch.setattr(hardware, "usable_memory", lambda: Memory(4 * MIB, 4 * MIB))
    assert doctor()["memory"].startswith("failure: This machine or its cgroup allows 4 MiB")


def test_the_arena_must_fit_in_free_memory_and_leave_room_for_the_engines(doctor, monkeypatch):
    monkeypatch.setattr(hardware, "usable_memory", lambda: Memory(20 * GIB, GIB + 4 * MIB))
    assert re.match("failure: .* Only 4 MiB is free", doctor()["memory"])
    monkeypatch.setattr(hardware, "usable_memory", lambda: Memory(20 * GIB, 2 * GIB))
    assert re.match("failure: .* Ray and the engines need 4 GiB", doctor()["memory"])
    monkeypatch.setattr(hardware, "usable_memory", lambda: Memory(20 * GIB, 4 * GIB))
    assert doctor()["memory"].startswith("warning")


def test_up_refuses_an_arena_that_leaves_no_room_for_the_engines(complaint, monkeypatch):
    monkeypatch.setattr("kvgrid_cache.shard.default_budgets.usable_memory", lambda: Memory(2 * GIB, 2 * GIB))
    assert "GiB for Ray, gateways and engines" in complaint("up", *SMALL, "--port", free_port(), "--model", "./absent")


@pytest.mark.parametrize(
    ("kind", "option", "is_warned"),
    [("nfs4", "local_lock=none", False), ("nfs", "nolock", True), ("fuse.s3fs", "", True)],
)
def test_a_mount_with_local_locks_is_named(doctor, monkeypatch, kind, option, is_warned):
    mount = SimpleNamespace(mountpoint="/", fstype=kind, opts=f"rw,{option}")
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [mount])
    assert ("locks" in doctor()) == is_warned


def test_with_no_budgets_given_the_shards_own_choices_are_shown(kvgrid, free_space, monkeypatch):
    free_space(100 * GIB)
    monkeypatch.setattr(hardware, "default_dram", lambda: 300 * MIB)
    _, printed = kvgrid("doctor", "--cache-dir", "cache")
    assert "cache.dram by default is 300 MiB" in printed
    assert "may take 50 GiB" in printed


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (True, "ok: Serve uses HAProxy"),
        (False, "warning: .*1,400 tokens a second.*curl --http2.*RAY_SERVE_ENABLE_HA_PROXY=1.*docs/deploying.md"),
        (None, "warning: .*did not say"),
    ],
)
def test_the_cluster_that_ray_start_noted_is_asked_for_its_proxy(doctor, monkeypatch, tmp_path, answer, expected):
    monkeypatch.setattr(proxy_check, "_uses_haproxy", lambda *_: answer)
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        (tmp_path / "ray").mkdir()
        (tmp_path / "ray/ray_current_cluster").write_text(address)
        assert re.match(expected, doctor()["proxy"])
    assert doctor()["proxy"].startswith("ok: No Ray cluster")
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert re.match("warning: .*did not say", doctor()["proxy"])


def test_the_proxy_that_a_serve_config_asks_for_is_part_of_the_question():
    assert proxy_check._configured_value(configs_directory() / "gpu.yaml") == "1"
    assert proxy_check._configured_value(None) == ""


@pytest.mark.parametrize(("free", "status"), [(2 * GIB, "ok"), (9 * MIB, "warning"), (7 * MIB, "failure")])
def test_shared_memory_must_hold_the_arena_and_should_hold_rays_objects(doctor, free_space, free, status):
    free_space(free)
    assert doctor()["shm"].startswith(status)


def test_a_running_shard_is_not_a_failure(doctor, free_space, tmp_path):
    free_space(MIB)
    claim = claim_directory(tmp_path / "cache")
    found = doctor()
    os.close(claim)
    assert re.match("warning: .*running shard", found["cache_dir"])
    assert re.match("warning: .*running shard", found["shm"])


def test_rdma_ports_matter_only_to_nixl(doctor, rdma_port):
    assert doctor()["rdma"].startswith("ok")
    assert doctor(cache={"transport": "nixl"})["rdma"].startswith("warning: No device")
    rdma_port("1: DOWN")
    assert doctor(cache={"transport": "nixl"})["rdma"].startswith("warning: No port of mlx5_0")
    rdma_port("4: ACTIVE")
    assert doctor(cache={"transport": "nixl"})["rdma"].startswith("ok: Active: mlx5_0:1")


def rdma_finding(transport):
    settings = SimpleNamespace(cache=SimpleNamespace(transport=transport), redis_url="redis://localhost")
    *_, finding = network.check_network(settings)
    return f"{finding.status}: {finding.message}"


@pytest.mark.parametrize(("driver", "works"), [("mlx5_core", True), ("bnxt_en", False), ("ice", False)])
def test_nixl_would_use_tcp_on_an_adapter_that_its_wheel_cannot_drive(doctor, rdma_port, tmp_path, driver, works):
    rdma_port("4: ACTIVE")
    (tmp_path / driver).mkdir()
    (tmp_path / "infiniband/mlx5_0/device").mkdir()
    (tmp_path / "infiniband/mlx5_0/device/driver").symlink_to(tmp_path / driver)
    assert re.match("ok" if works else f"warning: .*{driver}, so NIXL would use TCP", rdma_finding("auto"))
    assert rdma_finding("tcp").startswith("warning: Active, but not used" if works else "ok")


@pytest.mark.parametrize(
    ("variable", "value", "works"),
    [
        ("UCX_TLS", "tcp,sm", False),
        ("UCX_TLS", "^ib", False),
        ("UCX_TLS", "rc_x,tcp", True),
        ("UCX_TLS", "^tcp", True),
        ("UCX_NET_DEVICES", "eth0", False),
        ("UCX_NET_DEVICES", "^mlx5_0:1", False),
        ("UCX_NET_DEVICES", "eth0,mlx5_0:1", True),
    ],
)
def test_nixl_would_use_tcp_if_ucx_is_told_to(doctor, rdma_port, monkeypatch, variable, value, works):
    rdma_port("4: ACTIVE")
    monkeypatch.setenv(variable, value)
    assert rdma_finding("nixl").startswith("ok" if works else f"warning: {variable} leaves out")


def test_nixl_would_use_tcp_in_a_container_without_the_device_files(doctor, rdma_port, tmp_path):
    rdma_port("4: ACTIVE")
    (tmp_path / "uverbs0").unlink()
    assert re.match("warning: .* can be opened, so NIXL would use TCP", rdma_finding("nixl"))


def test_tls_rules_out_the_tcp_transport(doctor, monkeypatch):
    monkeypatch.setenv("RAY_USE_TLS", "1")
    assert rdma_finding("tcp").startswith("warning: With RAY_USE_TLS, chunks move as Ray objects")
    assert rdma_finding("ray").startswith("ok")


@pytest.mark.parametrize(
    ("limit", "capabilities", "transport", "status"),
    [
        (MIB, "0", "auto", "warning"),
        (MIB, "0", "ray", "ok"),
        (MIB, "0", "tcp", "ok"),
        (MIB, "4000", "auto", "ok"),
        (GIB, "0", "auto", "ok"),
        (-1, "0", "auto", "ok"),
    ],
)
def test_rdma_must_be_able_to_lock_the_arena(
    doctor, monkeypatch, tmp_path, rdma_port, limit, capabilities, transport, status
):
    rdma_port("4: ACTIVE")
    (tmp_path / "status").write_text(f"CapEff:\t{capabilities}\n")
    monkeypatch.setattr(hardware, "PROCESS_STATUS", tmp_path / "status")
    monkeypatch.setattr("resource.getrlimit", lambda _: (limit, limit))
    assert doctor(cache={"transport": transport})["memlock"].startswith(status)


@pytest.mark.parametrize(("direct", "status"), [(True, "ok"), (False, "warning")])
def test_direct_io_is_tried_as_a_shard_would(doctor, monkeypatch, direct, status):
    monkeypatch.setattr(SlotFile, "_try_direct", lambda _: direct)
    assert doctor()["o_direct"].startswith(status)


def test_what_the_cache_holds_counts_as_room_and_its_holes_do_not(doctor, free_space, tmp_path):
    free_space(5 * MIB)
    chunks = tmp_path / "cache" / disk_format.SLOT_FILE
    chunks.parent.mkdir()
    chunks.touch()
    os.truncate(chunks, 4 * MIB)
    assert re.match("warning: .*Free 3 MiB", doctor()["disk_space"])
    content = os.urandom(4 * MIB)
    chunks.write_bytes(content)
    assert doctor()["disk_space"].startswith("ok")
    assert list(chunks.parent.iterdir()) == [chunks]
    assert chunks.read_bytes() == content


def test_directories_on_one_file_system_share_its_free_space(doctor, free_space):
    free_space(5 * MIB)
    assert doctor("--cache-dir", "second")["disk_space"].startswith("warning")


def test_a_cache_from_a_newer_kvgrid_fails(doctor, monkeypatch, tmp_path):
    (tmp_path / "cache").mkdir()
    with monkeypatch.context() as future:
        future.setattr(disk_format, "FORMAT", 99)
        disk_format.save_manifest(tmp_path / "cache", disk_format.Manifest.fresh())
    assert re.match("failure: .*has format 99", doctor()["cache_dir"])


def test_with_no_url_redis_server_is_looked_for(doctor, monkeypatch):
    assert doctor()["redis"].startswith("ok")
    monkeypatch.setenv("PATH", "")
    assert doctor()["redis"].startswith("warning")


def test_redis_is_asked_with_its_password_which_is_never_shown(doctor, redis_server):
    def redis(credentials="", query=""):
        return doctor("--redis-url", f"unix://{credentials}{redis_server.socket}{query}")["redis"]

    assert re.match(r"ok: .* is version \d", redis())
    with Redis.from_url(redis_server.url) as client:
        client.execute_command("ACL", "SETUSER", "narrow", "on", f">{PASSWORD}", "~*", "+@all", "-info")
        client.config_set("requirepass", PASSWORD)
        assert client.dbsize() == 0
    assert redis(f":{PASSWORD}@").startswith("ok")
    assert redis(query=f"?password={PASSWORD}").startswith("ok")
    assert redis(f"narrow:{PASSWORD}@").startswith("warning")
    assert re.match("failure: .*password", redis())
    assert re.match("failure: .*password", redis(f":{PASSWORD}0@"))
    assert re.match("failure: .*database number", redis(f":{PASSWORD}@", "?db=99"))
    assert re.match("failure: .*option", doctor("--redis-url", f"unix:///unused?{PASSWORD}=1")["config"])


def test_redis_is_tried_with_keys_of_the_configs_application(doctor, redis_server):
    with Redis.from_url(redis_server.url) as client:
        client.execute_command("ACL", "SETUSER", "narrow", "on", f">{PASSWORD}", "~kvgrid:1:chat:*", "+@all")
    url = f"unix://narrow:{PASSWORD}@{redis_server.socket}"
    application = {"name": "chat", "import_path": "kvgrid.app:build", "args": {"models": [{"model": "a/b"}]}}
    assert doctor("--redis-url", url, applications=[application])["redis"].startswith("ok")
    assert re.match("failure: .*permission.*key", doctor("--redis-url", url)["redis"])


def test_a_redis_that_is_down_or_silent_fails(doctor, monkeypatch):
    monkeypatch.setattr(redis_check, "TIMEOUT_S", 0.05)
    url = f"redis://:{PASSWORD}@127.0.0.1"
    assert re.match("failure: .*Connection refused", doctor("--redis-url", f"{url}:{free_port()}")["redis"])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert re.match("failure: .*timed out", doctor("--redis-url", f"{url}:{silent.getsockname()[1]}")["redis"])


def test_redis_cluster_fails(doctor, short_path):
    bus = ["--bind", "127.0.0.1", "--cluster-port", str(free_port())]
    server = RedisServer(short_path, "--cluster-enabled", "yes", *bus)
    try:
        assert re.match("failure: .*cluster mode", doctor("--redis-url", server.url)["redis"])
    finally:
        server.stop()


@pytest.mark.parametrize(
    ("info", "status"),
    [
        ({"redis_version": "6.0.20"}, "failure"),
        ({"redis_version": "6.2.0"}, "ok"),
        ({"redis_version": "10.0.0"}, "ok"),
        ({"redis_version": "7.0.0", "role": "slave"}, "failure"),
    ],
)
def test_redis_must_be_a_recent_primary(doctor, redis_server, monkeypatch, info, status):
    monkeypatch.setattr(redis_check, "_info", AsyncMock(return_value=info))
    assert doctor("--redis-url", redis_server.url)["redis"].startswith(status)
