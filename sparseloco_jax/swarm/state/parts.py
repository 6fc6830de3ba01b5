"""One round's payloads as parts of bytes, and back to dense arrays on the host."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from sparseloco_jax import wire
from sparseloco_jax.compress.payload import is_compressed
from sparseloco_jax.swarm.protocol.records import Invalid
from sparseloco_jax.swarm.protocol.shared_state import Measure, Read, Share
from sparseloco_jax.swarm.state import aggregate, strips
from sparseloco_jax.swarm.store.clock import Clock
from sparseloco_jax.wire import message

_parallel = Clock().parallel


class Parts:
    """The layout of payloads with these formats."""

    def __init__(self, payloads: Any) -> None:
        self.payloads, self._structure = jax.tree.flatten(payloads, is_leaf=is_compressed)
        self._parts = strips.parts(self.payloads)
        self._templates = [[strip.like for strip in part] for part in self._parts]
        self.limits = list(map(message.largest_size, self._templates))

    def describe(self) -> list[str]:
        return list(map(message.describe, [self.payloads, *self._templates]))

    def dumps(self, payloads: Any) -> list[bytes]:
        leaves = jax.tree.leaves(jax.tree.map(np.asarray, payloads), is_leaf=is_compressed)
        if message.describe(leaves) != message.describe(self.payloads):
            raise ValueError("These payloads do not come from the swarm's model and compressor.")
        leaves = jax.tree.map(lambda x, like: x.reshape(like.shape), leaves, self.payloads)
        return _parallel(lambda p: wire.dumps([strips.cut(leaves, b) for b in p]), self._parts)

    def measure(self, part: int, data: bytes) -> Measure:
        try:
            return aggregate.measure(wire.loads(data, self._templates[part]), part)
        except wire.WireError as error:
            raise Invalid(f"invalid: {str(error)[0].lower()}{str(error)[1:-1]}") from None

    def _dense(self, strips_of: Callable[[int], Sequence[np.ndarray]]) -> Any:
        shapes = (x.format.shape if is_compressed(x) else x.shape for x in self.payloads)
        leaves = [np.empty(shape, np.float32) for shape in shapes]

        def fill(part: int) -> None:
            for strip, dense in zip(self._parts[part], strips_of(part), strict=True):
                strips.as_matrix(leaves[strip.leaf])[strip.rows] = dense

        _parallel(fill, range(len(self._parts)))
        return jax.tree.unflatten(self._structure, leaves)

    def decode(self, read: Read) -> Any:
        """The dense tree that one payload's parts stand for, exactly."""

        def dense(strip: Any, layout: strips.Strip) -> np.ndarray:
            flat = np.zeros(math.prod(layout.shape), np.float32)
            places, values = strips.entries(strip)
            flat[places] = values
            return flat.reshape(layout.shape)

        def strips_of(n: int) -> list[np.ndarray]:
            return list(map(dense, wire.loads(read(n), self._templates[n]), self._parts[n]))

        return self._dense(strips_of)

    def average(self, shares: Sequence[Share], exponents: Sequence[int], over: str) -> Any:
        firsts = [0, *itertools.accumulate(map(len, self._parts))]

        def strips_of(n: int) -> list[np.ndarray]:
            parts = ((wire.loads(s.read(n), self._templates[n]), s.weight, s.clip) for s in shares)
            ours = exponents[firsts[n] : firsts[n + 1]]
            return aggregate.average(self._parts[n], parts, ours, over)

        return self._dense(strips_of)
