"""Runs one job as N processes on this machine, each standing for a host.

    python scripts/launch_local.py 2 quickstart --mesh.cpu-devices 2

With GPUs, process i takes GPU i. All after N goes to `sparseloco train`.
"""

import os
import signal
import socket
import subprocess
import sys


def main(argv: list[str]) -> int:
    if not argv or not argv[0].isdigit() or int(argv[0]) < 1:
        print(__doc__, file=sys.stderr)
        return 2
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "sparseloco_jax", "train", *argv[1:]]
    command += ["--cluster.coordinator", coordinator, "--cluster.processes", argv[0]]
    hosts = [
        subprocess.Popen(
            [*command, "--cluster.process-id", str(number)],
            env={**os.environ, "JAX_LOCAL_DEVICE_IDS": str(number)},
        )
        for number in range(int(argv[0]))
    ]
    # A terminal sends Ctrl-C to all of them. SIGTERM comes to this process alone.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: [host.terminate() for host in hosts])
    statuses = [host.wait() for host in hosts]
    return max(128 - status if status < 0 else status for status in statuses)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
