"""Which of their tensors make up each of our leaves."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sparseloco_jax.models.config import ModelConfig

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


class Tensors(NamedTuple):
    """A leaf is a stack of their tensors, over the layers and then the experts, or just one."""

    pattern: str
    transposed: bool
    """They store every matrix but the embedding with its axes reversed, as [out, in]."""
    layers: Sequence[int]
    """Those that the leaf is a stack of."""

    @classmethod
    def of(cls, config: ModelConfig, path: tuple) -> "Tensors":
        name, layers = path[-1].key, config.stacks.get(path[0].key, ())
        return cls(config.traits.tensors[name], name != "embedding", layers)

    def within(self, spans: Sequence[slice]) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Each tensor in this part of the leaf: its name, and its place in the part."""
        numbers: list[Sequence[int]] = [range(s.start, s.stop) for s in spans]
        if self.layers:
            numbers[0] = self.layers[spans[0]]
        for pairs in itertools.product(*map(enumerate, numbers[: self.pattern.count("{}")])):
            yield self.pattern.format(*(n for _, n in pairs)), tuple(i for i, _ in pairs)

    def theirs(self, axes: Sequence) -> tuple:
        """The sizes or slices of a leaf's axes, as those of one tensor."""
        return tuple(axes[self.pattern.count("{}") :])[:: -1 if self.transposed else 1]
