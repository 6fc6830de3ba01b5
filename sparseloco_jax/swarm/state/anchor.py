"""The anchor and the outer optimizer's state, whole in one host's memory, for small models.

Accelerators differ in how they fuse, round and flush, and NumPy does none of that behind our
back. So the outer step runs here, one IEEE operation at a time, and devices get the result.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import Invalid
from sparseloco_jax.swarm.protocol.rules import Rules
from sparseloco_jax.swarm.protocol.shared_state import (
    ONE,
    SCORE_STEP,
    Measure,
    OnOneHost,
    Read,
    Share,
)
from sparseloco_jax.swarm.state.exact import TINY
from sparseloco_jax.swarm.state.parts import Parts
from sparseloco_jax.swarm.state.placement import host_device
from sparseloco_jax.swarm.store.clock import Clock
from sparseloco_jax.transforms.fragments import Fragment, Fragments
from sparseloco_jax.transforms.method import Method
from sparseloco_jax.transforms.payloads import overlap, selected

MethodOf = Callable[[dict[str, Any]], Method]
"""From a swarm's config, as founded or as amended, to its method."""
SNAPSHOT_PART = 2**24


def _cleaned(x: Any) -> np.ndarray:
    """A host array with no -0 and nothing near a denormal, which some backends would flush."""
    x = np.asarray(x)
    return np.where(np.abs(x) >= TINY, x, x.dtype.type(0)) if x.dtype.kind == "f" else x


def names_of(params: Any) -> list[str]:
    paths = (path for path, _ in jax.tree.leaves_with_path(params))
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]


def _init(method: Method, params: Any) -> Any:
    with jax.default_device(host_device()):
        return jax.tree.map(np.asarray, method.receiver.init(params))


def _step(method: Method, params: Any, state: Any, average: Any) -> tuple[Any, Any]:
    with jax.disable_jit(), jax.default_device(host_device()), np.errstate(all="ignore"):
        updates, state = method.receiver.update(average, state, params)

        def move(old: np.ndarray, update: Any) -> np.ndarray:
            new = old + np.asarray(update, np.float32)
            return _cleaned(np.where(np.isfinite(new), new, old))

        return jax.tree.map(move, params, updates), jax.tree.map(_cleaned, state)


def probe(method: Method, like: Any) -> list[float]:
    """Tells outer optimizers apart by what they do to a tree with one entry in each leaf."""
    tiny = jax.tree.map(lambda p: np.ones((1,) * len(p.shape), np.float32), like)
    params, state = tiny, _init(method, tiny)
    for step in (0.5, -0.25):
        params, state = _step(method, params, state, jax.tree.map(np.float32(step).__mul__, tiny))
    return [leaf.item() for leaf in jax.tree.leaves(params)]


class Anchor(OnOneHost):
    """Implements `SharedState`. Arrays are replaced, never changed, so others may hold them."""

    def __init__(self, params: Any, method_of: MethodOf, config: dict[str, Any]) -> None:
        """`config` is the founding one. `params` gives shapes; `start` or `restore` the values."""
        self._trial: Share | None = None
        self.overlap: float | None = None
        """Among the payloads that were last applied."""
        self._like = jax.tree.map(lambda p: jax.ShapeDtypeStruct(p.shape, np.float32), params)
        self._method_of = functools.lru_cache(4)(lambda text: method_of(json.loads(text)))
        self._parts_of = functools.lru_cache(512)(self._layout)
        method = self._method_of(text := json.dumps(config))
        method.check(self._like)
        self._fragments = Fragments(self._like, method.fragments)
        state = jax.eval_shape(method.receiver.init, self._like)
        self._arrays, self._structure = jax.tree.flatten((self._like, state))
        sizes = [math.prod(x.shape) * x.dtype.itemsize for x in self._arrays]
        self._offsets = [0, *itertools.accumulate(sizes)]
        starts = range(0, self._offsets[-1], SNAPSHOT_PART)
        self.snapshot_limits = [min(SNAPSHOT_PART, self._offsets[-1] - start) for start in starts]
        self._parallel = Clock().parallel
        self._hashes: list[str] = []
        self._use(text, 0)
        names = names_of(params)
        layout = [line for n in range(method.fragments) for line in self._parts(text, n).describe()]
        self.model = records.sha256(
            json.dumps([names, *layout, sizes, method.over, probe(method, self._like)]).encode()
        )

    def _layout(self, config: str, number: int) -> Parts:
        return Parts(self._method_of(config).payloads(self._like, self._fragments[number]))

    def _parts(self, config: str, number: int) -> Parts:
        return self._parts_of(config, self._fragments[number].like)

    def _use(self, config: str, number: int) -> None:
        self._method, self._number = self._method_of(config), number
        self._open = self._parts(config, number)
        self.payload_limits = self._open.limits

    def enter(self, rules: Rules) -> None:
        before = self._method
        self._use(json.dumps(rules.config), rules.fragment)
        if self._method is not before:
            state = jax.eval_shape(self._method.receiver.init, self._like)
            structure: Any = jax.tree.structure((self._like, state))
            if structure != self._structure:
                raise UserError("Under the amended config, the outer optimizer has another state.")

    @property
    def params(self) -> Any:
        return jax.tree.unflatten(self._structure, self._arrays)[0]

    def start(self, params: Any) -> None:
        params = jax.tree.map(lambda p: _cleaned(np.asarray(p, np.float32)), params)
        self._set(params, _init(self._method, params))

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
        return self._open.dumps(payloads)

    def measure(self, part: int, data: bytes) -> Measure:
        return self._open.measure(part, data)

    def _on_host(self, view: Callable[..., Any], number: int, *trees: Any) -> Any:
        """`Fragment.take` or `put`. They only move entries, so no bit changes."""
        if self._fragments.count == 1:
            return trees[-1]
        like = self._fragments[number].like
        with jax.default_device(host_device()):
            moved = _moved(view, self._fragments, like, number, *trees)
        return jax.tree.map(np.asarray, moved)

    def _whole(self, number: int, pieces: Any) -> Any:
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._like)
        return self._on_host(Fragment.put, number, zeros, pieces)

    def decode(self, read: Read, config: dict[str, Any], fragment: int) -> Any:
        """The dense tree that a payload of that round stands for, with zeros in other fragments."""
        return self._whole(fragment, self._parts(json.dumps(config), fragment).decode(read))

    def apply(self, shares: Sequence[Share], exponents: Sequence[int]) -> None:
        both = jax.tree.unflatten(self._structure, self._arrays)
        average = self._open.average(shares, exponents, self._method.over)
        moved = sum(int(np.count_nonzero(leaf)) for leaf in jax.tree.leaves(average))
        self.overlap = overlap(moved, selected(self._open.payloads), len(shares))
        params, state = self._on_host(Fragment.take, self._number, both)
        stepped = _step(self._method, params, state, average)
        self._set(*self._on_host(Fragment.put, self._number, both, stepped))

    def try_out(self, share: Share | None) -> None:
        self._trial = share

    def trial(self) -> Any:
        if (share := self._trial) is None:
            return self.params
        step = np.float32(SCORE_STEP * share.clip / ONE)
        dense = self._whole(self._number, self._open.decode(share.read))
        return jax.tree.map(lambda p, d: p - step * d, self.params, dense)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _moved(view: Any, fragments: Fragments, like: int, number: int, *trees: Any) -> Any:
    return view(Fragment(fragments, like, number), *trees)
