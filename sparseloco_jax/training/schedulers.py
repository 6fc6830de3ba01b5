"""What Slurm or a TPU slice says about this process."""

import os
import re
from pathlib import Path

import jax


def has_other_hosts() -> bool:
    """Whether this is one task of several under Slurm, or one host of several TPU hosts."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        return True
    if "tpu" not in (jax.config.values["jax_platforms"] or "tpu"):
        return False
    from jax._src import cloud_tpu_init
    from jax._src.clusters.cloud_tpu_cluster import GceTpuCluster

    # JAX sets this when it finds TPU chips on the PCI bus.
    if not getattr(cloud_tpu_init, "running_in_cloud_tpu_vm", False):
        return False
    if workers := os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES"):
        return "," in workers or int(os.environ.get("MEGASCALE_NUM_SLICES", "1")) > 1
    return GceTpuCluster.is_env_present() and GceTpuCluster.get_process_count() > 1


def _tasks_on_this_node() -> int:
    """Slurm writes 8(x2),4 for two nodes of eight tasks and one of four."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    return counts[min(int(os.environ.get("SLURM_NODEID", "0")), len(counts) - 1)]


def slurm_gpus() -> list[int] | None:
    """This task's share of the GPUs that it sees. JAX would take number SLURM_LOCALID alone."""
    env = os.environ
    if "SLURM_LOCALID" not in env or "JAX_LOCAL_DEVICE_IDS" in env:
        return None
    visible = len(env["CUDA_VISIBLE_DEVICES"].split(",")) if env.get("CUDA_VISIBLE_DEVICES") else 0
    visible = visible or int(env.get("SLURM_GPUS_ON_NODE", "0"))
    visible = visible or len(list(Path("/dev").glob("nvidia[0-9]*")))
    binding = env.get("SLURM_GPU_BIND") or env.get("SLURM_TRES_BIND", "")
    per_task = "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")
    share = visible // _tasks_on_this_node()
    if not share or ("none" not in binding and (binding or per_task)):
        return list(range(visible)) or None  # Slurm shows it only its own.
    first = share * int(env["SLURM_LOCALID"])
    return list(range(first, first + share))
