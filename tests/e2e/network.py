"""Hosts on one machine: a network namespace each, joined by a switch that leads nowhere else. Needs root."""

import ctypes
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from kvgrid.tools.up.processes import kill_all

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextmanager
def _returning():
    home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        yield
    finally:
        _libc.setns(home, _CLONE_NEWNET)
        os.close(home)


def can_make_hosts():
    with _returning():
        return bool(shutil.which("tc")) and not _libc.unshare(_CLONE_NEWNET)


class Host:
    """The namespace has no name, so it goes with its last process."""

    def __init__(self, address):
        self.address = address
        with _returning():
            _check(_libc.unshare(_CLONE_NEWNET))
            self._fd = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"
        self.run("ip link set lo up")

    @contextmanager
    def inside(self):
        """Sockets and processes that this thread makes meanwhile belong to the host."""
        with _returning():
            _check(_libc.setns(self._fd, _CLONE_NEWNET))
            yield

    def run(self, command):
        with self.inside():
            subprocess.run(command.split(), check=True)

    def start(self, command, **options):
        with self.inside():
            return subprocess.Popen(list(map(str, command)), start_new_session=True, **options)

    @contextmanager
    def sending_at(self, bits_per_s):
        self.run(f"tc qdisc add dev eth0 root tbf rate {bits_per_s} burst 256kb latency 20ms")
        try:
            yield
        finally:
            self.run("tc qdisc del dev eth0 root")

    @contextmanager
    def delaying(self, other, seconds):
        """Adds `seconds` to each round trip with `other`, all of it on the way there.

        A Python process carries that direction, which suits requests and acknowledgements. The way back is as fast.
        """
        command = [sys.executable, Path(__file__).with_name("delay_line.py"), self.address, other.address, seconds]
        with self.start(command, stdout=subprocess.PIPE) as line:
            try:
                assert line.stdout.readline(), "the delay line did not start: it needs /dev/net/tun"
                yield
            finally:
                line.kill()

    def processes(self):
        found, inode = [], os.fstat(self._fd).st_ino
        for process in psutil.process_iter():
            with suppress(OSError):
                if process.pid != os.getpid() and Path(f"/proc/{process.pid}/ns/net").stat().st_ino == inode:
                    found.append(process)
        return found

    def power_off(self):
        kill_all(self.processes)

    def close(self):
        self.power_off()
        os.close(self._fd)


class Network:
    def __init__(self):
        self.switch = Host("10.77.0.254")
        self.hosts = []
        for command in ("link add hub type bridge", f"address add {self.switch.address}/24 dev hub", "link set hub up"):
            self.switch.run(f"ip {command}")

    def add_host(self):
        host = Host(f"10.77.0.{len(self.hosts) + 1}")
        self.hosts.append(host)
        port = f"port{len(self.hosts)}"
        self.switch.run(f"ip link add {port} up master hub type veth peer name eth0 netns {host.path}")
        host.run(f"ip address add {host.address}/24 dev eth0")
        host.run("ip link set eth0 up")
        return host

    @contextmanager
    def cut_off(self, host):
        """Its packets vanish, in both directions."""
        port = f"port{self.hosts.index(host) + 1}"
        self.switch.run(f"ip link set {port} nomaster")
        try:
            yield
        finally:
            self.switch.run(f"ip link set {port} master hub")

    def close(self):
        for host in (*self.hosts, self.switch):
            host.close()


class FromHost(httpx.HTTPTransport):
    def __init__(self, host):
        super().__init__()
        self._host = host

    def handle_request(self, request):
        with self._host.inside():
            return super().handle_request(request)
