"""A tiny run, in this process or in one of its own."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp

from sparseloco_jax import cli

SETTINGS = str(Path(__file__).with_name("tiny.toml"))
TEXT = str(Path(__file__).parents[2] / "LICENSE")


def arguments(out, *flags):
    return ["train", SETTINGS, "--data.path", TEXT, "--out", str(out), *map(str, flags)]


def train(out, *flags):
    """Runs here, on the eight devices that the tests have."""
    cli.main(arguments(out, *flags))


def start(out, *flags):
    command = [sys.executable, "-m", "sparseloco_jax", *arguments(out, *flags)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process, status=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_for(condition, process):
    deadline = time.monotonic() + 400
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.001)


def metrics(out):
    """The records, without their timings."""
    path = out / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [
        {k: v for k, v in json.loads(line).items() if "seconds" not in k and k != "mfu"}
        for line in lines
    ]


def rounds_saved(out):
    return sorted(int(p.name) for p in (out / "checkpoints").glob("*") if p.name.isdigit())


def saved(out, number=None):
    """The arrays and the position of a checkpoint, read with Orbax alone."""
    path = out / "checkpoints" / str(number or rounds_saved(out)[-1])
    record = json.loads((path / "record" / "metadata").read_text())
    how = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in record["checksums"]}
    arrays = ocp.PyTreeCheckpointer().restore(path / "state", restore_args=how)
    return arrays, record["position"]


def assert_same_bits(out, other):
    (arrays, position), (expected, expected_position) = saved(out), saved(other)
    assert position == expected_position
    assert arrays.keys() == expected.keys()
    assert [name for name in arrays if arrays[name].tobytes() != expected[name].tobytes()] == []


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
