"""How to run an inner step: the memory and traffic of each mesh, recomputation and microbatch.

All of it is worked out from shapes. `scripts/compile_step.py` holds it against the compiler.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp

from sparseloco_jax import settings
from sparseloco_jax.models import costs, recompute
from sparseloco_jax.models.sharding import DATA, EXPERT, FSDP, TENSOR, Ways
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.mesh import MeshLayout, least_bytes_per_device, misfit, unsuited
from sparseloco_jax.training.methods import count
from sparseloco_jax.training.step import adds_in_place

_USABLE = 0.9
"""The share of the memory that an estimate may fill."""
# Those of a node of H100s, in bytes a second. Only their ratios to the arithmetic matter.
_NODE, _IN_NODE, _NETWORK_CARD, _MEMORY, _OPERATIONS = 8, 350e9, 45e9, 2.5e12, 500e12


class Memory(NamedTuple):
    """Bytes of one device."""

    state: int
    activations: int
    """A rough figure, with the weights that are gathered."""


def _policy(config: Config, ways: Ways) -> str:
    return recompute.policy(config.model, ways.fsdp * ways.expert * ways.tensor > 1)


def memory(config: Config, layout: MeshLayout, least: int | None = None) -> Memory:
    """`least` spares counting `least_bytes_per_device` again."""
    (groups, ways), model, length = layout, config.trainable, config.data.sequence_length
    state = least or least_bytes_per_device(config, groups, ways.devices)
    local, sequences = config.replicas // groups, -(-config.microbatch // ways.batch)
    if ways.data > 1:  # Each copy has the weights, a part's gradient, and the sum of those.
        trained = 8 * count(model.shapes) * local + 4 * count(model.frozen_shapes)
        state += trained * ways.data // ways.devices
    elif config.inner.accumulate > 1 and not adds_in_place(config, layout):
        state += 4 * count(model.shapes) * local // ways.devices
    if config.model.factory:
        return Memory(state, local * model.activation_bytes(sequences, length))
    return Memory(state, local * costs.activation_bytes(config.model, sequences, length, ways))


def _recomputing(config: Config) -> Iterator[Config]:
    """With each policy that the settings leave open, from the quickest on."""
    model = config.model
    if model.factory or model.remat or model.recompute != "auto":
        yield config
    else:
        yield from (settings.updated(config, {"model": {"recompute": p}}) for p in recompute.KEPT)


def _least(config: Config, layout: MeshLayout, copies: int) -> int:
    more = 4 * copies * count(config.trainable.shapes) // layout.ways.devices
    return more + least_bytes_per_device(config, layout.groups, layout.ways.devices)


def settled(config: Config, layout: MeshLayout, room: float | None, copies: int = 0) -> Config:
    """With `auto` replaced by the policy that keeps the most in `room` bytes, if that is known.

    A transport may hold more `copies` of the weights than the collective does.
    """
    *quicker, smallest = _recomputing(config)
    least = _least(config, layout, copies)
    fitting = (one for one in quicker if room and sum(memory(one, layout, least)) <= _USABLE * room)
    return next(fitting, smallest)


def least_traffic(config: Config, ways: Ways) -> dict[tuple[str, ...], float]:
    """The bytes that a device must send in a step, round rings, by the axes that they cross.

    In each part of a batch, a block's weights are gathered for both passes, unless they are kept,
    the output matrix is gathered once, and all gradients are summed once.
    """
    model, sent = config.model, defaultdict[tuple[str, ...], float](float)
    size, parts = jnp.dtype(model.dtype).itemsize, config.inner.accumulate
    trained, kept = count(config.trainable.shapes), recompute.KEPT[_policy(config, ways)]

    def send(amount: float, *axes: str) -> None:
        devices = math.prod(getattr(ways, name) for name in axes)
        if devices > 1:
            sent[tuple(n for n in axes if getattr(ways, n) > 1)] += amount * (1 - 1 / devices)

    if model.factory:
        send(12 * parts * count(config.trainable.whole.shapes), FSDP)
        send(8 * trained / ways.fsdp, DATA)
        return sent
    weights, length = costs.weight_counts(model), config.data.sequence_length
    summed = min(trained / count(config.trainable.whole.shapes), 1)
    each, passes = parts * size / ways.tensor, 2 - (recompute.GATHERED in kept) + summed
    stream = config.data.batch_size / ways.batch * length * model.width * size
    send(each * (passes * weights.dense + (1 + summed) * weights.head) + 2 * stream, FSDP, EXPERT)
    send(each * passes * weights.experts / ways.expert, FSDP)
    # Out and back in both passes, and out once more unless the tokens are kept.
    send(model.layers * stream * ways.expert * (5 - (recompute.HIDDEN in kept)), EXPERT)
    send(model.layers * stream * 2 * (5 - (recompute.PRODUCT in kept)), TENSOR)
    send((size + 4) * trained * ways.data / ways.devices, DATA)
    return sent


def _seconds(config: Config, ways: Ways) -> float:
    """Of a step, only to rank the choices. Half of the weights' traffic counts as hidden."""
    model, length = config.model, config.data.sequence_length
    operations = config.trainable.flops_per_token(length)
    seconds = 0.0
    if not model.factory:
        operations += costs.extra_flops_per_token(model, length, ways, _policy(config, ways))
        seconds += config.inner.accumulate * costs.expert_copy_bytes(model, ways) / _MEMORY
    seconds += operations * config.data.batch_size * length / ways.devices / _OPERATIONS
    for axes, size in least_traffic(config, ways).items():
        places = [Ways._fields.index(name) for name in axes]
        apart, spanned = math.prod(ways[max(places) + 1 :]), math.prod(ways[min(places) :])
        cards = max(_NODE // apart, 1)  # A ring uses the network card of each of its members.
        size /= 2 if FSDP in axes else 1
        seconds += size / (_IN_NODE if spanned <= _NODE else min(cards * _NETWORK_CARD, _IN_NODE))
    return seconds


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def propose(config: Config, layout: MeshLayout, room: float, copies: int = 0) -> Config | None:
    """The quickest mesh, recomputation and microbatch that fit the same devices, if any does."""
    devices = layout.ways.devices
    config = settings.updated(config, {"model": {"remat": False, "recompute": "auto"}})
    least, found = _least(config, layout, copies), []
    for sizes in itertools.product(_divisors(devices), repeat=len(Ways._fields)):
        if (ways := Ways(*sizes)).devices != devices or unsuited(config, ways):
            continue
        own = layout._replace(ways=ways)
        for parts in _divisors(config.data.batch_size):
            cut = settings.updated(config, {"mesh": ways._asdict(), "inner": {"accumulate": parts}})
            if misfit(cut, layout.devices, ways, None):
                continue
            fit = (
                one for one in _recomputing(cut) if sum(memory(one, own, least)) <= _USABLE * room
            )
            if best := next(fit, None):
                found.append((_seconds(best, ways), parts, best))
    return min(found, key=lambda one: one[:2])[2] if found else None
