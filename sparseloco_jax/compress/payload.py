"""The payload: what a replica sends for one leaf."""

import dataclasses
import sys
from typing import Any, Literal, NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from sparseloco_jax.compress import tiling

MISPLACED = (
    "A payload reached a step that expects dense arrays. Put sl.all_gather_average(axis_name) "
    "directly after the compressor, and optax.scale, optax.sgd and the like after that."
)


@dataclasses.dataclass(frozen=True)
class Format:
    """Everything about a payload that is known before its values are."""

    shape: tuple[int, ...]
    k: int
    chunk_size: int
    indices: Literal["explicit", "seeded", "dense"] = "explicit"
    """Sent with the values, drawn from the payload's seed, or all of them (k = chunk_size)."""
    basis: Literal["plain", "dct"] = "plain"
    code: Literal["float32", "bfloat16", "lloyd", "published"] = "float32"
    bits: int = 32

    @property
    def regions(self) -> tuple[tiling.Region, ...]:
        return tiling.regions(self.shape, self.k, self.chunk_size)

    @property
    def levels(self) -> int:
        """Levels stored with each chunk. From 4 bits on, only the two ends are."""
        if self.code != "lloyd":
            return 0
        return 2 ** (self.bits - 1) if self.bits <= 3 else 2

    @property
    def value_dtype(self) -> jnp.dtype:
        return jnp.dtype(self.code if self.code in ("float32", "bfloat16") else "uint8")


class Chunks(NamedTuple):
    """The kept entries of one region's chunks."""

    indices: jax.Array | None
    """int32[chunks, keep], ascending; None unless explicit. A chunk with fewer than `keep`
    non-zero entries fills its last slots with the chunk's size, and their values with 0."""
    values: jax.Array
    """[chunks, keep] of the format's `value_dtype`: numbers, or codes."""
    levels: jax.Array | None
    """uint16[chunks, format.levels] on the grid of `quantizers`; None unless "lloyd"."""


class Compressed:
    """A pytree node that refuses to be treated as a gradient."""

    format: Format

    def _misplaced(self, *_: Any) -> NoReturn:
        raise TypeError(MISPLACED)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _misplaced

    def _refuse_optax(self) -> None:
        # optax maps over leaves, so it would scale indices and codes without a word, and a
        # schedule even keeps their dtypes. Only the caller of the flattening gives it away.
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("jax._src.tree"):
            frame = frame.f_back
        caller = frame.f_globals.get("__name__", "")
        if caller.startswith("optax.") and not caller.endswith("._masking"):
            self._misplaced()


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Payload(Compressed):
    """One leaf, compressed."""

    format: Format
    regions: tuple[Chunks, ...]
    """One for each of `format.regions`."""
    table: jax.Array | None = None
    """float32[2**bits], the value of each code; None unless "published"."""
    seed: jax.Array | None = None
    """uint32[2], the same on every replica; None unless seeded."""

    def tree_flatten(self) -> tuple[tuple[Any, ...], Format]:
        self._refuse_optax()
        return (self.regions, self.table, self.seed), self.format

    @classmethod
    def tree_unflatten(cls, format: Format, children: tuple[Any, ...]) -> "Payload":
        return cls(format, *children)

    def check(self) -> None:
        """Raises if arithmetic on the leaves has turned indices or codes into something else."""
        for indices, values, _ in self.regions:
            scaled = indices is not None and indices.dtype != jnp.int32
            if scaled or values.dtype != self.format.value_dtype:
                raise TypeError(MISPLACED)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Deferred(Compressed):
    """A payload that is yet to be computed, so that error feedback can fuse all of its steps."""

    format: Format
    source: jax.Array
    seed: jax.Array | None = None

    def tree_flatten(self) -> tuple[tuple[Any, ...], Format]:
        self._refuse_optax()
        return (self.source, self.seed), self.format

    @classmethod
    def tree_unflatten(cls, format: Format, children: tuple[Any, ...]) -> "Deferred":
        return cls(format, *children)


def is_compressed(node: Any) -> bool:
    return isinstance(node, Compressed)


def template(format: Format) -> Payload:
    """The payload of a format, with shapes and dtypes in place of arrays."""

    def array(present: Any, shape: tuple[int, ...], dtype: Any) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype) if present else None

    regions = tuple(
        Chunks(
            array(format.indices == "explicit", (region.chunks, region.keep), jnp.int32),
            array(True, (region.chunks, region.keep), format.value_dtype),
            array(format.levels, (region.chunks, format.levels), jnp.uint16),
        )
        for region in format.regions
    )
    table = array(format.code == "published", (2**format.bits,), jnp.float32)
    return Payload(format, regions, table, array(format.indices == "seeded", (2,), jnp.uint32))
