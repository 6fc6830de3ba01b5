"""The anchor and the outer optimizer's state, held in the host's memory.

Accelerators differ in how they fuse, round and flush, and NumPy does none of that behind our
back. So the outer step runs here, one IEEE operation at a time, and devices get the result.
"""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax

from sparseloco_jax import wire
from sparseloco_jax.compress.payload import is_compressed
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import Invalid
from sparseloco_jax.swarm.protocol.rules import Rules
from sparseloco_jax.swarm.protocol.shared_state import ONE, Measure, Read, Share
from sparseloco_jax.swarm.state import aggregate, strips
from sparseloco_jax.swarm.store.clock import Clock
from sparseloco_jax.wire import message

SNAPSHOT_PART = 2**24
SCORE_STEP = 0.25
"""The share of a payload that is applied to score it. A whole one overshoots, honest or not."""
_TINY = np.float32(2.0**-100)


def _cleaned(x: Any) -> np.ndarray:
    """A host array with no -0 and nothing near a denormal, which some backends would flush."""
    x = np.asarray(x)
    return np.where(np.abs(x) >= _TINY, x, x.dtype.type(0)) if x.dtype.kind == "f" else x


class Anchor:
    """Implements `SharedState`. Arrays are replaced, never changed, so others may hold them."""

    def __init__(
        self,
        params: Any,
        payloads: Any,
        outer: optax.GradientTransformation,
        over: str,
        loss: Callable[[Any], float] | None = None,
    ) -> None:
        """`params` and `payloads` give only shapes. `start` or `restore` gives the values."""
        self._outer, self._over, self.loss = outer, over, loss
        self._like = jax.tree.map(lambda p: jax.ShapeDtypeStruct(p.shape, np.float32), params)
        state = jax.eval_shape(outer.init, self._like)
        self._arrays, self._structure = jax.tree.flatten((self._like, state))
        self._payloads = jax.tree.leaves(payloads, is_leaf=is_compressed)
        self._parts = strips.parts(self._payloads)
        self._templates = [[strip.like for strip in part] for part in self._parts]
        self.payload_limits = list(map(message.largest_size, self._templates))
        sizes = [math.prod(x.shape) * x.dtype.itemsize for x in self._arrays]
        self._offsets = [0, *itertools.accumulate(sizes)]
        starts = range(0, self._offsets[-1], SNAPSHOT_PART)
        self.snapshot_limits = [min(SNAPSHOT_PART, self._offsets[-1] - start) for start in starts]
        self._parallel = Clock().parallel
        self._hashes: list[str] = []
        names = [
            jax.tree_util.keystr(path, simple=True, separator="/")
            for path, _ in jax.tree.leaves_with_path(params)
        ]
        layout = map(message.describe, [self._payloads, *self._templates])
        self.model = records.sha256(
            json.dumps([names, *layout, sizes, over, self._probe()]).encode()
        )

    def enter(self, rules: Rules) -> None:
        if rules.fragments > 1:
            raise UserError("This peer cannot take part in a swarm with fragments.")

    def _probe(self) -> list[float]:
        """Tells outer optimizers apart by what they do to a tree with one entry in each leaf."""
        tiny = jax.tree.map(lambda p: np.ones((1,) * len(p.shape), np.float32), self._like)
        params, state = tiny, self._init(tiny)
        for step in (0.5, -0.25):
            params, state = self._step(params, state, jax.tree.map(np.float32(step).__mul__, tiny))
        return [leaf.item() for leaf in jax.tree.leaves(params)]

    def _init(self, params: Any) -> Any:
        with jax.default_device(_host()):
            return jax.tree.map(np.asarray, self._outer.init(params))

    def _step(self, params: Any, state: Any, average: Any) -> tuple[Any, Any]:
        with jax.disable_jit(), jax.default_device(_host()), np.errstate(all="ignore"):
            updates, state = self._outer.update(average, state, params)

            def move(old: np.ndarray, update: Any) -> np.ndarray:
                new = old + np.asarray(update, np.float32)
                return _cleaned(np.where(np.isfinite(new), new, old))

            return jax.tree.map(move, params, updates), jax.tree.map(_cleaned, state)

    @property
    def params(self) -> Any:
        return jax.tree.unflatten(self._structure, self._arrays)[0]

    def start(self, params: Any) -> None:
        params = jax.tree.map(lambda p: _cleaned(np.asarray(p, np.float32)), params)
        self._set(params, self._init(params))

    def _set(self, params: Any, state: Any) -> None:
        pairs = zip(jax.tree.leaves((params, state)), self._arrays, strict=True)
        self._arrays = [np.asarray(new, old.dtype, order="C") for new, old in pairs]
        self._hashes = []

    def _spans(self, arrays: Sequence[np.ndarray], part: int) -> Iterator[np.ndarray]:
        """A snapshot is the arrays' bytes one after another; these views make up a part of it."""
        start = part * SNAPSHOT_PART
        for array, offset in zip(arrays, self._offsets, strict=False):
            first, last = max(start - offset, 0), min(start + SNAPSHOT_PART - offset, array.nbytes)
            if first < last:
                yield array.reshape(-1).view(np.uint8)[first:last]

    def freeze(self) -> Read:
        arrays = self._arrays
        return lambda part: b"".join(span.data for span in self._spans(arrays, part))

    def hashes(self) -> Sequence[str]:
        if not self._hashes:
            read, parts = self.freeze(), range(len(self.snapshot_limits))
            self._hashes = self._parallel(lambda part: records.sha256(read(part)), parts)
        return self._hashes

    def restore(self, read: Read) -> None:
        arrays = [np.empty(x.shape, x.dtype) for x in self._arrays]

        def fill(part: int) -> None:
            data = np.frombuffer(read(part), np.uint8)
            if len(data) != self.snapshot_limits[part]:
                raise Invalid
            for span in self._spans(arrays, part):
                span[:], data = data[: len(span)], data[len(span) :]

        self._parallel(fill, range(len(self.snapshot_limits)))
        self._arrays, self._hashes = arrays, []

    def dumps(self, payloads: Any) -> list[bytes]:
        """A tree of payloads, in parts."""
        leaves = jax.tree.leaves(jax.tree.map(np.asarray, payloads), is_leaf=is_compressed)
        if message.describe(leaves) != message.describe(self._payloads):
            raise ValueError("These payloads do not come from the swarm's model and compressor.")
        leaves = jax.tree.map(lambda x, like: x.reshape(like.shape), leaves, self._payloads)
        return self._parallel(lambda p: wire.dumps([strips.cut(leaves, b) for b in p]), self._parts)

    def measure(self, part: int, data: bytes) -> Measure:
        try:
            return aggregate.measure(wire.loads(data, self._templates[part]), part)
        except wire.WireError as error:
            raise Invalid(f"invalid: {str(error)[0].lower()}{str(error)[1:-1]}") from None

    def _dense(self, strips_of: Callable[[int], Sequence[np.ndarray]]) -> Any:
        like, structure = jax.tree.flatten(self._like)
        leaves = [np.empty(leaf.shape, np.float32) for leaf in like]

        def fill(part: int) -> None:
            for strip, dense in zip(self._parts[part], strips_of(part), strict=True):
                strips.as_matrix(leaves[strip.leaf])[strip.rows] = dense

        self._parallel(fill, range(len(self._parts)))
        return jax.tree.unflatten(structure, leaves)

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

    def apply(self, shares: Sequence[Share], exponents: Sequence[int]) -> None:
        firsts = [0, *itertools.accumulate(map(len, self._parts))]

        def strips_of(n: int) -> list[np.ndarray]:
            parts = ((wire.loads(s.read(n), self._templates[n]), s.weight, s.clip) for s in shares)
            ours = exponents[firsts[n] : firsts[n + 1]]
            return aggregate.average(self._parts[n], parts, ours, self._over)

        params, state = jax.tree.unflatten(self._structure, self._arrays)
        self._set(*self._step(params, state, self._dense(strips_of)))

    def gains(self, shares: Sequence[Share]) -> Sequence[float]:
        loss, params = self.loss, self.params
        assert loss is not None

        def loss_after(share: Share) -> float:
            step = np.float32(SCORE_STEP * share.clip / ONE)
            return loss(jax.tree.map(lambda p, d: p - step * d, params, self.decode(share.read)))

        before = loss(params)
        return [before - loss_after(share) for share in shares]


def _host() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return jax.local_devices()[0]
