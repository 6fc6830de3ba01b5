"""The anchor of layout 1: whole in NumPy, with payloads in strips of rows. It is frozen.

With a strip's exponent E from the manifest, and a payload's weight w and clip factor c:

    q       = v · c · 2**(24 − 16 − E), rounded to the nearest integer, ties to even
    mean    = Σ w·q / Σ w, rounded to the nearest integer, ties away from zero
    average = mean · 2**(E − 24)
"""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sparseloco_jax import wire
from sparseloco_jax.compress import tiling
from sparseloco_jax.compress.payload import Payload, is_compressed, template
from sparseloco_jax.swarm.anchor import outer
from sparseloco_jax.swarm.anchor.anchor import MethodOf, names_of
from sparseloco_jax.swarm.anchor.cells import host_device
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import ONE, Invalid
from sparseloco_jax.swarm.protocol.rules import Rules
from sparseloco_jax.swarm.protocol.verdicts import Measure
from sparseloco_jax.swarm.store.parts import Duties, Read, Summand
from sparseloco_jax.transforms.fragments import Fragments
from sparseloco_jax.wire import message

STRIP_ENTRIES, PART_ENTRIES, PART_VALUES, SNAPSHOT_PART = 2**21, 2**24, 2**21, 2**24


class Strip(NamedTuple):
    leaf: int
    rows: slice
    """Of the leaf as a matrix."""
    like: Any
    shape: tuple[int, int]


def _strips(number: int, leaf: Any) -> list[Strip]:
    format = leaf.format if is_compressed(leaf) else None
    rows, cols = tiling.matrix_shape(tuple(format.shape if format else leaf.shape))
    unit = tiling.tile_shape(format.chunk_size)[0] if format else 1
    height = max(1, STRIP_ENTRIES // max(cols * unit, 1)) * unit

    def strip(start: int) -> Strip:
        shape = min(height, rows - start), cols
        dense = None if format else jax.ShapeDtypeStruct(shape, leaf.dtype)
        like = template(dataclasses.replace(format, shape=shape)) if format else dense
        return Strip(number, slice(start, start + shape[0]), like, shape)

    return [strip(start) for start in range(0, rows if cols else 0, height)]


def _entries(strip: Any) -> tuple[np.ndarray | slice, np.ndarray]:
    """Where in the flattened strip its values go, each place once, and the values."""
    if not is_compressed(strip):
        return slice(None), strip.astype(np.float32).astype(np.float64).ravel()
    width, places, values = strip.format.shape[1], [], []
    for region, kept in zip(strip.format.regions, strip.regions, strict=True):
        down, across = np.divmod(np.arange(region.chunks), region.grid_cols)
        corner = (region.row + down * region.tile_rows) * width
        corner += region.col + across * region.tile_cols
        row, col = np.divmod(np.arange(region.size + 1), region.tile_cols)
        indices = np.arange(region.size)[None] if kept.indices is None else kept.indices
        fitted = kept.levels if strip.table is None else strip.table
        value = strip.format.coder.decode_on_host(kept.values, fitted)
        used = np.broadcast_to(indices < region.size, value.shape)
        places.append((corner[:, None] + (row * width + col)[indices])[used])
        values.append(value[used])
    return np.concatenate(places), np.concatenate(values).astype(np.float64)


def _measure(strip: Any) -> Measure:
    values = _entries(strip)[1]
    if (peak := float(np.abs(values).max(initial=0))) > 2.0**32:
        raise Invalid("invalid: a value is above 2**32")
    shift = 15 - math.frexp(peak)[1]
    squares = int(np.square(np.rint(values * 2.0**shift).astype(np.int64)).sum())
    return Measure(squares << 2 * (163 - shift), (peak,))


class Strips:
    """The layout of payloads with these formats. Each part is a message of the wire."""

    def __init__(self, payloads: Any) -> None:
        self.payloads, self._structure = jax.tree.flatten(payloads, is_leaf=is_compressed)
        self.parts: list[list[Strip]] = [[]]
        entries = values = 0
        for strip in (s for n, leaf in enumerate(self.payloads) for s in _strips(n, leaf)):
            size = sent = math.prod(strip.shape)
            if is_compressed(strip.like):
                sent = sum(region.chunks * region.keep for region in strip.like.format.regions)
            if self.parts[-1] and (entries + size > PART_ENTRIES or values + sent > PART_VALUES):
                self.parts.append([])
                entries = values = 0
            self.parts[-1].append(strip)
            entries, values = entries + size, values + sent
        self.templates = [[strip.like for strip in part] for part in self.parts]

    def loads(self, part: int, data: bytes) -> list[Any]:
        try:
            return wire.loads(data, self.templates[part])
        except wire.WireError as error:
            raise Invalid(f"invalid: {str(error)[0].lower()}{str(error)[1:-1]}") from None

    def joined(self, parts: Sequence[bytes]) -> Any:
        """The payloads of the whole leaves."""
        loaded = itertools.chain(*itertools.starmap(self.loads, enumerate(parts)))
        strips = list(zip(itertools.chain(*self.parts), loaded, strict=True))

        def whole(number: int, like: Any) -> Any:
            if not (own := [(strip, x) for strip, x in strips if strip.leaf == number]):
                return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)
            if not is_compressed(like):
                return np.concatenate([x for _, x in own]).reshape(like.shape)
            rest, regions = [list(x.regions) for _, x in own], []
            for region in like.format.regions:
                end = region.row + region.grid_rows * region.tile_rows
                inside = (s.rows.start < end and region.row < s.rows.stop for s, _ in own)
                chunks = [kept.pop(0) for kept in itertools.compress(rest, inside)]
                regions.append(jax.tree.map(lambda *x: np.concatenate(x), *chunks))
            return Payload(like.format, tuple(regions), own[0][1].table)

        return jax.tree.unflatten(
            self._structure, itertools.starmap(whole, enumerate(self.payloads))
        )

    def average(self, summands: Sequence[Summand], exponents: Sequence[int], over: str) -> Any:
        shapes = (x.format.shape if is_compressed(x) else x.shape for x in self.payloads)
        leaves, remaining = [np.zeros(shape, np.float32) for shape in shapes], iter(exponents)
        for number, part in enumerate(self.parts):
            totals, senders = np.zeros((2, sum(math.prod(s.shape) for s in part)), np.int64)
            ends, own = (
                np.cumsum([math.prod(s.shape) for s in part]),
                [next(remaining) for _ in part],
            )
            sums = list(zip(np.split(totals, ends), np.split(senders, ends), own, strict=False))
            for read, weight, clip in summands:
                for x, (total, count, exponent) in zip(
                    self.loads(number, read(number)), sums, strict=True
                ):
                    places, values = _entries(x)
                    scale = clip / ONE * 2.0 ** (24 - exponent)
                    total[places] += np.rint(values * scale).astype(np.int64) * weight
                    if over == "senders" and is_compressed(x) and x.format.indices != "dense":
                        count[places] += (values != 0) * weight
                    else:
                        count += weight
            for strip, (total, count, exponent) in zip(part, sums, strict=True):
                mean = np.sign(total) * ((2 * np.abs(total) + count) // np.maximum(2 * count, 1))
                matrix = leaves[strip.leaf].reshape(tiling.matrix_shape(leaves[strip.leaf].shape))
                matrix[strip.rows] = (mean * 2.0 ** (exponent - 24)).reshape(strip.shape)
        return jax.tree.unflatten(self._structure, leaves)


class WholeAnchor:
    """As much of a `SharedState` as a replay needs."""

    def __init__(self, params: Any, method_of: MethodOf, config: dict[str, Any]) -> None:
        self._like = jax.tree.map(lambda p: jax.ShapeDtypeStruct(p.shape, np.float32), params)
        self._method_of = functools.cache(lambda text: method_of(json.loads(text)))
        method = self._method_of(text := json.dumps(config))
        self._fragments = fragments = Fragments(self._like, method.fragments)
        self._strips = functools.cache(
            lambda text, like: Strips(self._method_of(text).payloads(self._like, fragments[like]))
        )
        state = jax.eval_shape(method.receiver.init, self._like)
        self._arrays, self._structure = jax.tree.flatten((self._like, state))
        sizes = [math.prod(x.shape) * x.dtype.itemsize for x in self._arrays]
        starts = range(0, sum(sizes), SNAPSHOT_PART)
        self.snapshot_limits = [min(SNAPSHOT_PART, sum(sizes) - start) for start in starts]
        self.snapshot_duties = Duties(*[range(len(starts))] * 2)
        each = (self._strips(text, fragments[n].like) for n in range(method.fragments))
        layout = [message.describe(x) for one in each for x in (one.payloads, *one.templates)]
        facts = [names_of(params), *layout, sizes, method.over]
        facts.append(outer.probe(method.receiver, self._like))
        self.model = records.sha256(json.dumps(facts).encode())

    def enter(self, rules: Rules) -> None:
        self._method, self._number = (
            self._method_of(text := json.dumps(rules.config)),
            rules.fragment,
        )
        self._open = self._strips(text, self._fragments[rules.fragment].like)
        self.payload_limits = list(map(message.largest_size, self._open.templates))
        self.payload_duties = Duties(*[range(len(self.payload_limits))] * 2)

    @property
    def trees(self) -> tuple[Any, Any]:
        """The parameters, and the outer optimizer's state."""
        return jax.tree.unflatten(self._structure, self._arrays)

    @property
    def params(self) -> Any:
        return self.trees[0]

    def hashes(self) -> list[str]:
        """A snapshot is the arrays' bytes, one after another."""
        data = memoryview(b"".join(x.tobytes() for x in self._arrays))
        return [
            records.sha256(data[n : n + SNAPSHOT_PART]) for n in range(0, len(data), SNAPSHOT_PART)
        ]

    def restore(self, read: Read) -> None:
        data = b"".join(map(read, range(len(self.snapshot_limits))))
        if len(data) != sum(self.snapshot_limits):
            raise Invalid
        starts = itertools.accumulate((x.size * x.dtype.itemsize for x in self._arrays), initial=0)
        pairs = zip(self._arrays, starts, strict=False)
        self._arrays = [np.frombuffer(data, x.dtype, x.size, n).reshape(x.shape) for x, n in pairs]

    def plain(self, part: int, data: bytes) -> bytes:
        return data

    def measure(self, part: int, data: bytes) -> Measure:
        return Measure.joined(list(map(_measure, self._open.loads(part, data))))

    def _moved(self, view: Callable[..., Any], *trees: Any) -> Any:
        """`Fragment.take` or `put`. They only move entries, so no bit changes."""
        if self._fragments.count == 1:
            return trees[-1]
        with jax.default_device(host_device()):
            return jax.tree.map(np.asarray, jax.jit(view)(*trees))

    def apply(
        self, summands: Sequence[Summand], exponents: Sequence[int], rate: None = None
    ) -> None:
        average = self._open.average(summands, exponents, self._method.over)
        fragment = self._fragments[self._number]
        params, state = self._moved(fragment.take, self.trees)
        stepped = outer.step(self._method.receiver, params, state, average)
        leaves = jax.tree.leaves(self._moved(fragment.put, self.trees, stepped))
        self._arrays = [
            np.asarray(x, old.dtype) for x, old in zip(leaves, self._arrays, strict=True)
        ]
