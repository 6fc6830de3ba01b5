"""Processes behind shaped links. This needs root and iproute2, and `unshare --net` around it."""

import os
import subprocess
import sys
import time
from typing import Any

SERVER = "10.77.0.1"


def _shell(commands: str) -> None:
    subprocess.run(["sh", "-ec", commands], check=True)


def start_network() -> None:
    if subprocess.check_output(["ip", "-o", "addr"]):
        sys.exit("Run this under `unshare --net`, so that it changes no real network.")
    _shell(f"ip link set lo up; ip addr add {SERVER}/32 dev lo")


def _shape(kbit: int) -> str:
    return f"root tbf rate {kbit}kbit burst {max(3000, kbit)} latency 2s"


def behind(number: int, down: int, up: int, command: list[str], **streams: Any) -> subprocess.Popen:
    """In its own network namespace, joined to the server's by a veth pair of these kbit/s."""
    inside = (
        f"read _; ip addr add 10.77.{number}.2/24 dev wan; ip link set wan up; "
        f'ip route add default via 10.77.{number}.1; tc qdisc add dev wan {_shape(up)}; exec "$@"'
    )
    command = ["unshare", "--net", "sh", "-ec", inside, "sh", *command]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, **streams)
    while os.readlink(f"/proc/{process.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
        time.sleep(0.01)
    _shell(
        f"ip link add v{number} type veth peer name wan netns {process.pid}; "
        f"ip addr add 10.77.{number}.1/24 dev v{number}; ip link set v{number} up; "
        f"tc qdisc add dev v{number} {_shape(down)}"
    )
    print(file=process.stdin, flush=True)
    return process


def reshape(number: int, process: subprocess.Popen, down: int, up: int) -> None:
    """Changes the speeds of a link that `behind` made."""
    _shell(
        f"tc qdisc change dev v{number} {_shape(down)}; "
        f"nsenter -t {process.pid} -n tc qdisc change dev wan {_shape(up)}"
    )
