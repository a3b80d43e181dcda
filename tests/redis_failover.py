"""A real Redis primary, its replica and a sentinel, for tests that fail over."""

import socket
import subprocess
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

import redis

from tests.support import wait_for

SERVICE = "kvgrid"


class RedisWithSentinel:
    """They listen on `host`. `launcher` goes before each command, such as `ip netns exec NAME`. Call `stop`."""

    def __init__(self, directory, host="127.0.0.1", password=None, sentinel_password=None, launcher=(), tls=False):
        self.host = host
        self._directory = directory
        self._password = password
        self._launcher = launcher
        self._processes = {}
        self._certificate, self._key = make_certificate(directory, host) if tls else (None, None)
        self.primary_port, self.replica_port, self.sentinel_port = _free_ports(3)
        self.sentinel = self._client(self.sentinel_port, sentinel_password)
        login = f":{password}@" if password else ""
        query = {"sentinel_password": sentinel_password, "ssl_ca_certs": self._certificate}
        query = urlencode({name: value for name, value in query.items() if value})
        scheme = "rediss" if tls else "redis"
        self.url = f"{scheme}+sentinel://{login}{host}:{self.sentinel_port}/{SERVICE}?{query}".rstrip("?")
        try:
            self._start_server(self.primary_port)
            self._start_server(self.replica_port, f"replicaof {host} {self.primary_port}")
            self._wait_for_replica()
            self._start_sentinel(sentinel_password)
        except BaseException:
            self.stop()
            raise

    @property
    def primary(self):
        return self._client(self.primary_port, self._password)

    @property
    def replica(self):
        return self._client(self.replica_port, self._password)

    @property
    def primary_pid(self):
        return self._processes[self.primary_port].pid

    @contextmanager
    def primary_down(self):
        """It comes back empty, with no failover, and the replica then follows it."""
        self._kill(self.primary_port)
        try:
            yield
        finally:
            self._start_server(self.primary_port)

    def cut_replication(self):
        """The next failover loses all writes from now on."""
        self._wait_for_replica()
        offset = self.primary.info("replication")["master_repl_offset"]
        wait_for(lambda: self.replica.info("replication")["slave_repl_offset"] >= offset)
        self.replica.config_set("masterauth", "wrong")
        self.replica.client_kill_filter(_type="master")

    def fail_over(self, kill=True):
        """Returns once the sentinel names the replica. The old primary becomes the replica.

        With `kill`, it dies first and comes back empty. Otherwise it takes writes until the sentinel demotes it.
        """
        old, new = self.primary_port, self.replica_port
        wait_for(self._sentinel_sees_replica)
        if kill:
            self._kill(old)
        wait_for(lambda: self._ask_for_failover(new))
        self.primary_port, self.replica_port = new, old
        self.primary.config_set("masterauth", self._password or "")
        if kill:
            self._start_server(old, f"replicaof {self.host} {new}")

    def stop_sentinel(self):
        self._kill(self.sentinel_port)

    def stop(self):
        for port in list(self._processes):
            self._kill(port)

    def _sentinel_sees_replica(self):
        replicas = self.sentinel.sentinel_slaves(SERVICE)
        return any(
            (replica["port"], replica["flags"], replica["master-port"])
            == (self.replica_port, "slave", self.primary_port)
            for replica in replicas
        )

    def _ask_for_failover(self, new_port):
        if self.sentinel.sentinel_master(SERVICE)["port"] == new_port:
            return True
        with suppress(redis.ResponseError):  # one is under way, or the replica is not yet fit
            self.sentinel.execute_command("SENTINEL", "FAILOVER", SERVICE)
        return False

    def _wait_for_replica(self):
        wait_for(lambda: self.replica.info("replication").get("master_link_status") == "up", pause_s=0.02)

    def _start_server(self, port, *lines):
        if self._password:
            lines = (*lines, f"requirepass {self._password}", f"masterauth {self._password}")
        (self._directory / f"{port}.rdb").unlink(missing_ok=True)
        self._start(port, ['save ""', f"dbfilename {port}.rdb", "repl-diskless-sync-delay 0", *lines])

    def _start_sentinel(self, sentinel_password):
        # Its quorum of 2 is never reached, so it fails over only when it is told to, however slow the machine is.
        lines = [f"sentinel monitor {SERVICE} {self.host} {self.primary_port} 2"]
        lines.append(f"sentinel failover-timeout {SERVICE} 10000")
        if self._password:
            lines.append(f"sentinel auth-pass {SERVICE} {self._password}")
        if sentinel_password:
            lines.append(f"requirepass {sentinel_password}")
        self._start(self.sentinel_port, lines, "--sentinel")

    def _start(self, port, lines, *flags):
        config = self._directory / f"{port}.conf"
        common = [f"bind {self.host}", f"port {port}", "protected-mode no", f"dir {self._directory}"]
        if self._certificate:
            common += ["port 0", f"tls-port {port}", "tls-replication yes", "tls-auth-clients no"]
            common += [f"tls-{kind}-file {self._certificate}" for kind in ("cert", "ca-cert")]
            common.append(f"tls-key-file {self._key}")
        config.write_text("\n".join([*common, *lines, ""]))
        command = [*self._launcher, "redis-server", config, *flags]
        self._processes[port] = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_for(lambda: self._listens(port), pause_s=0.02)

    def _listens(self, port):
        assert self._processes[port].poll() is None, "redis-server has stopped"
        with socket.socket() as probe:
            return probe.connect_ex((self.host, port)) == 0

    def _kill(self, port):
        process = self._processes.pop(port)
        process.kill()
        process.wait()

    def _client(self, port, password):
        tls = {"ssl": True, "ssl_ca_certs": self._certificate} if self._certificate else {}
        return redis.Redis(self.host, port, password=password, protocol=2, **tls)


def make_certificate(directory, host):
    certificate, key = directory / "cert.pem", directory / "key.pem"
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:{host}"
    subprocess.run(["openssl", *request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


def _free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports
