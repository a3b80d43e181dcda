"""Delays the packets that this host sends to one address, on kernels that lack netem.

They are routed into a TUN device, held here, and then sent on unchanged. Usage: delay_line.py OWN TARGET SECONDS
"""

import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

_TUNSETIFF = 0x400454CA
_IFF_TUN = 0x1
_IFF_NO_PI = 0x1000
_MAX_PACKET_BYTES = 2048


def divert(own_address, target):
    """The device and its route go when this process does."""
    tunnel = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH22x", b"delay", _IFF_TUN | _IFF_NO_PI))
    for device in ("all", "eth0"):  # the target's answers do not come in by the route that leads to it
        Path(f"/proc/sys/net/ipv4/conf/{device}/rp_filter").write_text("0")
    for command in ("link set delay up txqueuelen 10000", f"route add {target} dev delay src {own_address}"):
        subprocess.run(["ip", *command.split()], check=True)
    return tunnel


def forward(tunnel, target, delay_s):
    link = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
    held = deque()
    while True:
        wait_s = max(0, held[0][0] - time.monotonic()) if held else None
        select.select([tunnel], [], [], wait_s)
        with suppress(BlockingIOError):
            while True:
                packet = os.read(tunnel, _MAX_PACKET_BYTES)
                if packet[0] >> 4 == 4:  # the kernel also greets a new device in IPv6
                    held.append((time.monotonic() + delay_s, packet))
        now = time.monotonic()
        while held and held[0][0] <= now:
            link.sendto(held.popleft()[1], (target, 0))


if __name__ == "__main__":
    own_address, target, delay_s = sys.argv[1:]
    tunnel = divert(own_address, target)
    print("ready", flush=True)
    forward(tunnel, target, float(delay_s))
