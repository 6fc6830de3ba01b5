"""Two real processes of two devices each, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

from sparseloco_jax.training import cluster, schedulers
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


@pytest.mark.slow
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
    ("variables", "gpus"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 TASKS=1(x2) SLURM_LOCALID=0", [0, 1, 2, 3]),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 TASKS=4(x2) SLURM_LOCALID=3", [3]),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 TASKS=4(x1),2 SLURM_LOCALID=1", [2, 3]),
        ("CUDA_VISIBLE_DEVICES=5 TASKS=8(x2) SLURM_LOCALID=5 SLURM_GPUS_PER_TASK=1", [0]),
        ("CUDA_VISIBLE_DEVICES=0,1 TASKS=2(x2) SLURM_LOCALID=1 SLURM_GPUS_PER_TASK=2", [0, 1]),
        ("SLURM_GPUS_ON_NODE=2 TASKS=1(x2) SLURM_LOCALID=0", [0, 1]),
        ("SLURM_GPUS_ON_NODE=2 TASKS=1(x2) SLURM_LOCALID=0 JAX_LOCAL_DEVICE_IDS=1", None),
    ],
)
def test_a_slurm_task_takes_its_share_of_the_gpus_that_it_sees(monkeypatch, variables, gpus):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    variables = variables.replace("TASKS=", "SLURM_STEP_TASKS_PER_NODE=")
    for pair in f"{variables} SLURM_NODEID=1 SLURM_STEP_NUM_TASKS=2".split():
        monkeypatch.setenv(*pair.split("="))
    calls = []
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **named: calls.append(named))
    cluster.join(ClusterConfig())
    assert [call["local_device_ids"] for call in calls] == [gpus]


@pytest.mark.parametrize(
    ("workers", "slices", "listed", "several"),
    [
        ("a", 1, 9, False),
        ("a,b", 1, 0, True),
        ("a", 2, 0, True),
        ("", 1, 1, False),
        ("", 1, 4, True),
    ],
)
def test_a_single_tpu_host_waits_for_no_others(monkeypatch, workers, slices, listed, several):
    listing = types.SimpleNamespace(is_env_present=lambda: True, get_process_count=lambda: listed)
    monkeypatch.setattr("jax._src.clusters.cloud_tpu_cluster.GceTpuCluster", listing)
    monkeypatch.setattr("jax._src.cloud_tpu_init.running_in_cloud_tpu_vm", True)
    monkeypatch.setattr(schedulers, "jax", mock.Mock(**{"config.values": {"jax_platforms": ""}}))
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", workers)
    monkeypatch.setenv("MEGASCALE_NUM_SLICES", str(slices))
    assert schedulers.has_other_hosts() == several


WORDS = ["--data.path", "my text; $(false) 'a' \"b\""]


def launcher(folder, script, programs):
    for name, text in programs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (folder / name).chmod(0o755)
    env = {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}", "PYTHON": "true"}
    return lambda *words: subprocess.run(
        [SCRIPTS / script, *words], env=env, cwd=folder, text=True, capture_output=True, timeout=60
    )


def test_the_slurm_launcher_hands_its_arguments_on_as_they_are(tmp_path):
    programs = {"srun": 'shift; exec "$@"', "sparseloco": 'printf "%s\\n" "$@"'}
    launch = launcher(tmp_path, "launch_slurm.sh", programs)
    assert launch(*WORDS).stdout.splitlines() == ["train", *WORDS]


def test_the_pod_launcher_detaches_keeps_a_log_and_stops_the_run(tmp_path):
    trainer = """trap 'echo saved; exit' TERM; printf "%s\\n" "$@"
        for _ in $(seq 600); do sleep 0.1; done"""
    programs = {
        "gcloud": 'c=${!#}; if [[ $c == --command=* ]]; then bash -c "${c#*=}"; fi',
        "sparseloco-env/bin/sparseloco": trainer,
        **dict.fromkeys(["git", "tar", "sparseloco-env/bin/pip"], "true"),
    }
    launch = launcher(tmp_path, "launch_tpu_pod.sh", programs)
    assert launch("pod", "zone", *WORDS).returncode == 0
    assert "under way" in launch("pod", "zone", *WORDS).stderr
    assert launch("--stop", "pod", "zone").stdout.endswith("saved\n")
    assert launch("--log", "pod", "zone").stdout.splitlines() == ["train", *WORDS, "saved"]
    assert launch("--stop", "pod", "zone").returncode == 0
