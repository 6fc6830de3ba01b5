"""A real S3 server on loopback, for the tests and the scripts."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import obstore

SECRET = "test-secret-3f9a1c7e"


def binary() -> str | None:
    return os.environ.get("SPARSELOCO_TEST_WEED") or shutil.which("weed")


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [s.getsockname()[1] for s in sockets]
    for s in sockets:
        s.close()
    return ports


def s3_environment(endpoint: str) -> dict[str, str]:
    return {
        "AWS_ACCESS_KEY_ID": "test-key-id-58d2",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "NO_PROXY": "*",
    }


class Seaweed:
    """Serves the bucket "swarm". It can be stopped, and started again on the same data."""

    def __init__(self, folder: Path, address: str = "127.0.0.1", flags: Sequence[str] = ()) -> None:
        services = [
            f"{s}.port{g}" for s in ("master", "volume", "filer", "s3") for g in ("", ".grpc")
        ]
        self.ports = dict(zip(services, free_ports(len(services)), strict=True))
        self.folder, self.address, self.flags = folder, address, flags
        self.environment = s3_environment(f"http://{address}:{self.ports['s3.port']}")

    def start(self) -> Self:
        environment = os.environ | self.environment
        command = [binary(), "server", f"-dir={self.folder}", "-s3", "-s3.port.iceberg=0"]
        command += [f"-ip={self.address}", f"-ip.bind={self.address}", "-master.telemetry=false"]
        command += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.preStopSeconds=0"]
        command += [f"-{name}={port}" for name, port in self.ports.items()]
        command += self.flags
        log = self.folder / "log"
        with log.open("a") as file:
            self.process = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
        master = f"{self.address}:{self.ports['master.port']}.{self.ports['master.port.grpc']}"
        bucket = obstore.store.S3Store(
            "swarm",
            endpoint=self.environment["AWS_ENDPOINT_URL"],
            access_key_id=self.environment["AWS_ACCESS_KEY_ID"],
            secret_access_key=SECRET,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )
        deadline = time.monotonic() + 180
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                socket.create_connection((self.address, self.ports["s3.port"])).close()
                subprocess.run(
                    [binary(), "shell", f"-master={master}"],
                    input=b"s3.bucket.create -name swarm\n",
                    env=environment,
                    capture_output=True,
                    timeout=60,
                )
                bucket.put("ready", b"ready" * 1000)
            except (OSError, obstore.exceptions.BaseError, subprocess.TimeoutExpired):
                time.sleep(0.5)
            else:
                return self
        self.stop()
        raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.stop()
