"""A peer whose anchor and error buffer lie on its hosts' CPUs, which also run its exchange."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from sparseloco_jax.errors import UserError
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine


def more_copies(config: Config, overlap: bool) -> int:
    """Of the weights, beyond `train`'s: two anchors in cells, and what was sent."""
    return 0 if config.mesh.offload else 2 + overlap


def _on_cpus(mesh: Mesh) -> Mesh:
    """A CPU device for each device, on the same host."""
    try:
        spare = {host: list[Any]() for host in range(jax.process_count())}
        for cpu in jax.devices("cpu"):
            spare[cpu.process_index].append(cpu)
    except RuntimeError:
        raise UserError("mesh.offload needs JAX's CPU backend. Add cpu to JAX_PLATFORMS.") from None
    try:  # From the last on, so that even where all are CPUs, JAX refuses to mix the two meshes.
        cpus = [spare[device.process_index].pop() for device in mesh.devices.flat]
    except IndexError:
        raise UserError(
            "mesh.offload needs a CPU device for each accelerator. Give --mesh.cpu-devices "
            f"{len(mesh.local_devices)}."
        ) from None
    return Mesh(np.reshape(cpus, mesh.devices.shape), mesh.axis_names)


def _moved(tree: Any, source: Mesh, target: Mesh) -> Any:
    """Each shard goes to its device's counterpart, so none passes between hosts."""
    counterpart = dict(zip(source.devices.flat, target.devices.flat, strict=True))

    def move(x: jax.Array) -> jax.Array:
        shards = [
            jax.device_put(shard.data, counterpart[shard.device], may_alias=False)
            for shard in x.addressable_shards
        ]
        assert isinstance(x.sharding, NamedSharding)
        sharding = NamedSharding(target, x.sharding.spec)
        return jax.make_array_from_single_device_arrays(x.shape, sharding, shards)

    return tree if source is target else jax.tree.map(move, tree)


class Places:
    """Where a peer takes its steps, and where it exchanges: the same, unless it offloads."""

    def __init__(self, engine: Engine) -> None:
        self._mesh, self.exchanging, config = engine.mesh, engine, engine.config
        if config.mesh.offload:
            plain = dataclasses.replace(
                config, mesh=dataclasses.replace(config.mesh, offload=False)
            )
            self.exchanging = Engine(plain, _on_cpus(engine.mesh))

    def for_exchange(self, tree: Any) -> Any:
        return _moved(tree, self._mesh, self.exchanging.mesh)

    def for_steps(self, tree: Any) -> Any:
        return _moved(tree, self.exchanging.mesh, self._mesh)
