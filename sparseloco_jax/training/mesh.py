"""Lays replicas on devices: "replica" spans the slow links, and "fsdp" the fast ones."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from sparseloco_jax.errors import UserError
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import build_method, count
from sparseloco_jax.training.state import state_shapes

AXES = ("replica", "fsdp")
_MOST_CPU_GROUPS = 8


def set_up_cpu_devices(config: Config) -> None:
    """Splits the CPU into devices, unless the user has. Accelerators are not affected."""
    flagged = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    devices = config.mesh.cpu_devices
    if devices is None and (flagged or jax.config.values["jax_num_cpu_devices"] > 0):
        return
    if devices is None:
        groups = max(n for n in range(1, _MOST_CPU_GROUPS + 1) if config.replicas % n == 0)
        devices = max(1, groups * (config.mesh.fsdp or 1) // (config.cluster.processes or 1))
    jax.config.update("jax_num_cpu_devices", devices)


def _device_memory(devices: Sequence[Any]) -> int | None:
    local = [d for d in devices if d.process_index == jax.process_index()]
    if devices[0].platform == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // len(local)
    try:
        return (local[0].memory_stats() or {}).get("bytes_limit")
    except jax.errors.JaxRuntimeError:  # Devices that are only compiled for have no statistics.
        return None


def least_bytes_per_device(config: Config, groups: int, fsdp: int) -> int:
    """State, weights and gradients. Activations come on top."""
    model = config.trainable
    state = state_shapes(build_method(config), model.shapes, config.replicas)
    shared, private = count((state.receiver, model.frozen_shapes)), count(state.inner)
    if not config.mesh.offload:
        shared, private = shared + count(state.anchor), private + count(state.sender)
    working = 2 * (count(model.shapes) + model.rejoined) * config.replicas
    return 4 * (shared + (private + working) // groups) // fsdp


def misfit(config: Config, devices: int, fsdp: int, memory: int | None) -> str | None:
    """Why the run does not fit these devices, each with `memory` bytes; None if it does."""
    groups = devices // fsdp
    if devices % fsdp:
        return f"mesh.fsdp ({fsdp}) must divide the number of devices"
    if config.replicas % groups:
        return f"{config.replicas} replicas do not spread evenly over {groups} groups of {fsdp}"
    if config.model.factory is None and config.model.width % fsdp:
        return f"mesh.fsdp ({fsdp}) must divide model.width ({config.model.width})"
    if config.microbatch % fsdp:
        return (
            f"mesh.fsdp ({fsdp}) must divide data.batch_size / inner.accumulate "
            f"({config.microbatch})"
        )
    if memory is not None and (needed := least_bytes_per_device(config, groups, fsdp)) > memory:
        return f"each would need over {needed / 2**30:.1f} GiB, and has {memory / 2**30:.1f} GiB"
    return None


def _alternatives(config: Config, devices: int, memory: int | None) -> str:
    fitting = []
    for fsdp in (n for n in range(1, devices + 1) if devices % n == 0):
        groups = devices // fsdp
        nearest = max(1, round(config.replicas / groups)) * groups
        for replicas in dict.fromkeys([nearest, groups]):
            changed = Config.from_dict({**config.to_dict(), "replicas": replicas})
            if misfit(changed, devices, fsdp, memory) is None:
                fitting.append(f"--replicas {replicas} --mesh.fsdp {fsdp}")
                break
    if not fitting:
        return "No mesh of these devices fits. Use more devices or a smaller model."
    return f"These would fit: {'; '.join(fitting)}."


def _arrange(devices: Sequence[Any], groups: int, fsdp: int) -> np.ndarray:
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if devices[0].platform == "tpu" and slices == 1:
        return mesh_utils.create_device_mesh(
            (groups, fsdp), devices, allow_split_physical_axes=True
        )
    if devices[0].platform == "tpu" and groups % slices == 0:
        return mesh_utils.create_hybrid_device_mesh(
            (groups // slices, fsdp), (slices, 1), devices, allow_split_physical_axes=True
        )
    ordered = sorted(devices, key=lambda d: (getattr(d, "slice_index", 0), d.process_index, d.id))
    return np.array(ordered).reshape(groups, fsdp)


def build_mesh(config: Config, devices: Sequence[Any] | None = None) -> Mesh:
    """The mesh, or a `UserError` that lists those that would fit."""
    devices = devices or jax.devices()
    total, memory = len(devices), _device_memory(devices)
    fsdp = config.mesh.fsdp or (total // config.replicas if total % config.replicas == 0 else 1)
    if reason := misfit(config, total, fsdp, memory):
        raise UserError(
            f"This run does not fit the {total} {devices[0].platform.upper()} devices: {reason}. "
            + _alternatives(config, total, memory)
        )
    return Mesh(_arrange(devices, total // fsdp, fsdp), AXES)
