"""Lays replicas on devices: "replica" spans the slow links, and the other axes the fast ones."""

import importlib.util
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from sparseloco_jax.errors import UserError
from sparseloco_jax.models.sharding import DATA, EXPERT, FSDP, SEQUENCES, TENSOR, Ways
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import build_method, count
from sparseloco_jax.training.state import state_shapes

AXES = ("replica", "fsdp")
_MOST_CPU_GROUPS = _ACCELERATORS_OF_A_HOST = 8


class MeshLayout(NamedTuple):
    """The mesh: `groups` of devices, each of which runs one replica or several."""

    groups: int
    ways: Ways

    @property
    def devices(self) -> int:
        return self.groups * self.ways.devices

    @classmethod
    def of(cls, mesh: Mesh) -> "MeshLayout":
        return cls(mesh.shape["replica"], Ways.of(mesh))


def ways_of(config: Config, devices: int | None = None) -> Ways:
    """Unless it is set, "fsdp" takes what is left of a replica's even share of these devices."""
    mesh = config.mesh
    ways = Ways(mesh.data, 1, mesh.expert, mesh.tensor)
    each, rest = divmod(devices or 0, config.replicas * ways.devices)
    return ways._replace(fsdp=mesh.fsdp or (each if each and not rest else 1))


def _may_have_accelerators() -> bool:
    """Without starting a backend."""
    installed = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    return installed and jax.config.values["jax_platforms"] != "cpu"


def set_up_cpu_devices(config: Config) -> None:
    """Splits the CPU into devices, unless the user has. Accelerators are not affected."""
    flagged = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    devices = config.mesh.cpu_devices
    if devices is None and (flagged or jax.config.values["jax_num_cpu_devices"] > 0):
        return
    if devices is None:
        groups = max(n for n in range(1, _MOST_CPU_GROUPS + 1) if config.replicas % n == 0)
        devices = max(1, groups * ways_of(config).devices // (config.cluster.processes or 1))
        if config.mesh.offload and _may_have_accelerators():  # A peer needs one for each of them.
            devices = max(devices, _ACCELERATORS_OF_A_HOST)
    jax.config.update("jax_num_cpu_devices", devices)


def device_memory(devices: Sequence[Any]) -> int | None:
    """The bytes that JAX may use on one of this host's devices."""
    local = [d for d in devices if d.process_index == jax.process_index()]
    if devices[0].platform == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // len(local)
    try:
        return (local[0].memory_stats() or {}).get("bytes_limit")
    except jax.errors.JaxRuntimeError:  # Devices that are only compiled for have no statistics.
        return None


def least_bytes_per_device(config: Config, groups: int, shards: int) -> int:
    """State, weights and gradients. Activations come on top."""
    model = config.trainable
    state = state_shapes(build_method(config), model.shapes, config.replicas)
    shared, private = count((state.receiver, model.frozen_shapes)), count(state.inner)
    if not config.mesh.offload:
        shared, private = shared + count(state.anchor), private + count(state.sender)
    working = 2 * (count(model.shapes) + model.rejoined) * config.replicas
    return 4 * (shared + (private + working) // groups) // shards


def _named(ways: Ways, *axes: str) -> str:
    """Those of these axes that are in use, and their devices together."""
    used = {name: size for name in axes if (size := getattr(ways, name)) > 1} or {FSDP: 1}
    return f"{' × '.join(f'mesh.{name}' for name in used)} ({math.prod(used.values())})"


def unsuited(config: Config, ways: Ways) -> str | None:
    """Why the model cannot be cut so, on any number of devices; None if it can."""
    model = config.model
    if model.factory and ways.of_model:
        return f"{_named(ways, *ways.of_model)} needs a built-in family, not a model.factory"
    if ways.expert > 1 and (not model.experts or model.experts % ways.expert):
        return f"mesh.expert ({ways.expert}) must divide model.experts ({model.experts or 'none'})"
    for name, size in ("kv_heads", model.num_kv_heads), ("ffn", model.ffn):
        if size % ways.tensor:
            return f"mesh.tensor ({ways.tensor}) must divide model.{name} ({size})"
    return None


def misfit(config: Config, devices: int, ways: Ways, memory: int | None) -> str | None:
    """Why the run does not fit these devices, each with `memory` bytes; None if it does."""
    groups, sharing = devices // ways.devices, _named(ways, *SEQUENCES)
    if devices % ways.devices:
        return f"{_named(ways, *Ways._fields)} must divide the number of devices"
    if config.replicas % groups:
        return (
            f"{config.replicas} replicas do not spread evenly over {groups} groups of "
            f"{ways.devices}"
        )
    if config.model.factory is None and config.model.width % ways.batch:
        return f"{sharing} must divide model.width ({config.model.width})"
    if config.microbatch % ways.batch:
        return f"{sharing} must divide data.batch_size / inner.accumulate ({config.microbatch})"
    if memory and (needed := least_bytes_per_device(config, groups, ways.devices)) > memory:
        return f"each would need over {needed / 2**30:.1f} GiB, and has {memory / 2**30:.1f} GiB"
    return None


def _alternatives(config: Config, devices: int, given: Ways, memory: int | None) -> str:
    fitting = []
    for ways in (given._replace(fsdp=n) for n in range(1, devices + 1)):
        if devices % ways.devices:
            continue
        groups = devices // ways.devices
        nearest = max(1, round(config.replicas / groups)) * groups
        for replicas in dict.fromkeys([nearest, groups]):
            changed = Config.from_dict({**config.to_dict(), "replicas": replicas})
            if misfit(changed, devices, ways, memory) is None:
                fitting.append(f"--replicas {replicas} --mesh.fsdp {ways.fsdp}")
                break
    if fitting:
        return f"These would fit: {'; '.join(fitting)}."
    if given.devices > given.fsdp:
        return f"No mesh with {_named(given, DATA, EXPERT, TENSOR)} fits. `plan` proposes one."
    return "No mesh of these devices fits. Use more devices or a smaller model."


def _arrange(devices: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if devices[0].platform == "tpu" and slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    if devices[0].platform == "tpu" and shape[0] % slices == 0:
        inside, across = (shape[0] // slices, *shape[1:]), (slices, *[1] * len(shape[1:]))
        return mesh_utils.create_hybrid_device_mesh(
            inside, across, devices, allow_split_physical_axes=True
        )
    ordered = sorted(devices, key=lambda d: (getattr(d, "slice_index", 0), d.process_index, d.id))
    return np.array(ordered).reshape(shape)


def build_mesh(config: Config, devices: Sequence[Any] | None = None) -> Mesh:
    """The mesh, or a `UserError` that lists those that would fit.

    It has the axes "replica" and "fsdp", and the others only where they are in use.
    """
    devices = devices or jax.devices()
    total, memory, ways = len(devices), device_memory(devices), ways_of(config, len(devices))
    if reason := unsuited(config, ways):
        raise UserError(f"{reason}.")
    if reason := misfit(config, total, ways, memory):
        raise UserError(
            f"This run does not fit the {total} {devices[0].platform.upper()} devices: {reason}. "
            + _alternatives(config, total, ways, memory)
        )
    axes = {"replica": total // ways.devices}
    axes |= {name: size for name, size in ways._asdict().items() if size > 1 or name == FSDP}
    return Mesh(_arrange(devices, tuple(axes.values())), tuple(axes))
