"""What one device sends, computes and holds in an inner step, read from the compiled program."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sparseloco_jax.models.blocks import groups
from sparseloco_jax.models.sharding import Ways
from sparseloco_jax.training.config import Config
from sparseloco_jax.transforms.traffic import Instruction, device_groups, shape_bytes, total


class Costs(NamedTuple):
    sent: dict[str, float]
    """Bytes, by the axes of the mesh that a collective spans."""
    beside_products: float
    """Those of them whose collective is scheduled to run during a matrix product."""
    operations: float
    """Of matrix products and attention."""
    memory: int
    """Arguments, results, temporaries and code."""


def _sizes(shape: str) -> list[int]:
    return [int(n) for n in re.findall(r"\d+", shape.partition("[")[2].partition("]")[0])]


def _sent(one: Instruction, devices: int) -> float:
    """By each of these devices, round a ring."""
    given, others = sum(map(shape_bytes, one.operands)), (devices - 1) / devices
    if "ragged" in one.kind:  # Its larger buffer is sized for the worst routing.
        return min(map(shape_bytes, one.operands[:2])) * others
    shares = {"all-gather": devices - 1, "all-reduce": 2 * others, "collective-permute": 1}
    return given * shares.get(one.kind.removesuffix("-start"), others)


def _operations(one: Instruction) -> float:
    if "__cudnn$fmha" in one.details:
        scores = re.search(r'"intermediate_tensor_shape".*?"dimensions": ?(\[.*?\])', one.details)
        assert scores, one
        # The backward pass computes the scores again, beside its own four products.
        products = 5 if "Backward" in one.details else 2
        seen = 0.5 if 'CAUSAL"' in one.details else 1
        return 2 * products * seen * math.prod(_sizes(scores[1])) * _sizes(one.operands[0])[-1]
    if one.kind == "dot" or "__cublas" in one.details:
        axes = re.search(r'lhs_contracting_dim\w*"?[=:] ?[{\[]([^}\]]*)', one.details)
        left = _sizes(one.operands[0])
        summed = [left[int(n)] for n in re.findall(r"\d+", axes[1] if axes else "")]
        return 2 * math.prod(_sizes(one.result)) * math.prod(summed)
    return 0


def _beside_products(text: str) -> set[str]:
    """The collectives that have one between their start and their end. The text is in order."""
    started, found = set[str](), set[str]()
    for line in text.splitlines():
        if start := re.match(r"\s+%(\S+) = .*? [a-z-]+-start\(", line):
            started.add(start[1])
        elif end := re.search(r"-done\(%([^)]+)\)", line):
            started.discard(end[1])
        elif started and re.search(r" while\(| dot\(|__cublas|__cudnn|__triton\w*_gemm", line):
            found |= started
    return found


def read(text: str, axes: Mapping[str, int], parts: int, passes: float) -> Costs:
    """Without the memory. `parts` and `passes` are the lengths of two loops."""
    names, hidden = [name for name in axes if axes[name] > 1], _beside_products(text)
    places = np.indices([axes[name] for name in names] or [1]).reshape(max(len(names), 1), -1)

    def cost(one: Instruction) -> Any:
        """Operations, bytes beside products, and then bytes for each set of axes, as a mask."""
        unit = np.eye(2 + 2 ** len(names))
        if not one.is_collective:
            return unit[0] * _operations(one)
        joined = device_groups(one.details, places.shape[1])
        spanned = np.any([np.ptp(places[:, group], axis=1) for group in joined], axis=0)
        mask = sum(2**n for n in np.flatnonzero(spanned))
        return (unit[2 + mask] + unit[1] * (one.name in hidden)) * _sent(one, len(joined[0]))

    def trips(loop: Instruction) -> float:
        if not (name := re.search(r'op_name="([^"]*)"', loop.details)):
            return (
                parts - 1
            )  # The compiler has made it anew, to start the first one's gathers early.
        return passes if name[1].endswith("passes/while") else 1  # That over the steps counts once.

    operations, beside, _, *sent = total(text, cost, lambda each: max(each, key=np.sum), trips)
    by_axes = {
        "+".join(name for n, name in enumerate(names) if mask >> n & 1): size
        for mask, size in enumerate(sent, 1)
    }
    return Costs({name: size for name, size in by_axes.items() if size}, beside, operations, 0)


def of(compiled: Any, config: Config, axes: Mapping[str, int], passes: float = 1) -> Costs:
    use = compiled.memory_analysis()
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    memory = held + use.temp_size_in_bytes + use.generated_code_size_in_bytes
    return read(compiled.as_text(), axes, config.inner.accumulate, passes)._replace(memory=memory)


def useful_operations(config: Config, devices: int) -> float:
    """Of one of a replica's devices."""
    length = config.data.sequence_length
    return config.trainable.flops_per_token(length) * config.data.batch_size * length / devices


def expert_passes(config: Config, ways: Ways) -> float:
    """The mean length of the loop over a device's own experts, where tokens choose at random."""
    model, tokens = config.model, config.microbatch * config.data.sequence_length
    if ways.expert == 1:
        return 1
    choices, own = (
        tokens * ways.expert // ways.batch * model.active_experts,
        model.experts // ways.expert,
    )
    size = groups.rows_of_a_group(choices, groups.GROUPS_PER_OWN_EXPERT * model.experts)
    loads = np.random.default_rng(0).binomial(choices, 1 / model.experts, (1000, own))
    return float(np.ceil(np.ceil(loads / size).sum(axis=1) / own).mean())
