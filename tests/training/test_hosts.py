"""Two real processes of two devices each, on loopback."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from sparseloco_jax.training import cluster
from sparseloco_jax.training.config import ClusterConfig
from tests.training import tiny

pytestmark = pytest.mark.xdist_group("hosts")

SCRIPTS = Path(__file__).parents[2] / "scripts"
MESH = ("--mesh.fsdp", 2)


def start_hosts(out, *flags_of_each):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = ("--cluster.coordinator", f"127.0.0.1:{probe.getsockname()[1]}")
    cluster += ("--cluster.processes", 2, "--cluster.heartbeat-seconds", 20)
    return [
        tiny.start(out, *MESH, *cluster, "--cluster.process-id", number, *flags)
        for number, flags in enumerate(flags_of_each or [(), ()])
    ]


def test_two_hosts_survive_a_kill_and_a_signal_and_end_where_one_process_does(tmp_path):
    alone, out = tmp_path / "alone", tmp_path / "together"
    tiny.finish(tiny.start(alone, *MESH))

    first, second = start_hosts(out)
    tiny.wait_for(lambda: tiny.rounds_saved(out), first)
    second.kill()
    second.communicate()
    output = first.communicate(timeout=60)[0]
    assert first.returncode != 0
    assert "Start all hosts again" in output or "Terminating process" in output

    first, second = start_hosts(out, *[("--checkpoint.every", 1)] * 2)
    before = tiny.rounds_saved(out)[-1]
    tiny.wait_for(lambda: any((out / "checkpoints").glob(f"{before + 1}*")), first)
    second.terminate()
    assert "The same command resumes" in tiny.finish(first, 128 + signal.SIGTERM)
    assert "step" not in tiny.finish(second, 128 + signal.SIGTERM)
    assert tiny.rounds_saved(out)[-1] == len(tiny.metrics(out))

    launcher = [sys.executable, SCRIPTS / "launch_local.py", "2", *tiny.arguments(out, *MESH)[1:]]
    output = subprocess.run(launcher, capture_output=True, text=True, timeout=400)
    assert output.returncode == 0, output.stderr
    assert output.stdout.count("Validation loss") == 1
    tiny.assert_same_bits(out, alone)
    assert tiny.metrics(out) == tiny.metrics(alone)


def test_hosts_with_different_settings_refuse_to_train(tmp_path):
    for process in start_hosts(tmp_path / "run", (), ("--seed", 1)):
        assert "seed is 1 there and 0 here" in tiny.finish(process, 2)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("tasks", "joins"), [("1", 0), ("16", 1)])
def test_a_slurm_step_of_several_tasks_is_detected(monkeypatch, tasks, joins):
    calls = []
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", tasks)
    monkeypatch.setattr("jax.distributed.initialize", lambda *given, **_: calls.append(given))
    cluster.join(ClusterConfig())
    assert calls == [(None, None, None)] * joins


@pytest.mark.parametrize(
    ("script", "tool", "lead", "body"),
    [
        ("launch_slurm.sh", "srun", [], 'shift; exec "$@"'),
        (
            "launch_tpu_pod.sh",
            "gcloud",
            ["pod", "zone"],
            'c=${!#}; if [[ $c == *" train "* ]]; then bash -c "${c#*bin/}"; fi',
        ),
    ],
)
def test_a_launcher_hands_its_arguments_on_as_they_are(tmp_path, script, tool, lead, body):
    for name, text in ((tool, body), ("sparseloco", "printf '%s\\n' \"$@\""), ("git", "true")):
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    words = ["--data.path", "my text; $(false) 'a' \"b\""]
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    output = subprocess.check_output([SCRIPTS / script, *lead, *words], env=env, text=True)
    assert output.splitlines() == ["train", *words]
