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
    """They store every matrix but the embedding as [out, in]."""

    @classmethod
    def of(cls, config: ModelConfig, path: tuple) -> "Tensors":
        return cls(config.traits.tensors[path[-1].key], path[-1].key != "embedding")

    def within(self, spans: Sequence[slice]) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Each tensor in this part of the leaf: its name, and its place in the part."""
        stacks = [enumerate(range(s.start, s.stop)) for s in spans[: self.pattern.count("{}")]]
        for pairs in itertools.product(*stacks):
            yield self.pattern.format(*(n for _, n in pairs)), tuple(i for i, _ in pairs)

    def theirs(self, axes: Sequence) -> tuple:
        """The sizes or slices of a leaf's axes, as those of one tensor."""
        return tuple(axes[self.pattern.count("{}") :])[:: -1 if self.transposed else 1]
