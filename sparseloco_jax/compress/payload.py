"""The payload: what a replica sends for one leaf."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from sparseloco_jax.compress import tiling
from sparseloco_jax.compress.codes import CODES, Code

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
    code: str = "float32"
    """A name in `codes.CODES`."""
    bits: int = 32

    @property
    def regions(self) -> tuple[tiling.Region, ...]:
        return tiling.regions(self.shape, self.k, self.chunk_size)

    @property
    def coder(self) -> Code:
        return CODES[self.code](self.bits)

    @property
    def levels(self) -> int:
        return self.coder.levels

    @property
    def value_dtype(self) -> jnp.dtype:
        return self.coder.dtype


class Chunks(NamedTuple):
    """The kept entries of one region's chunks."""

    indices: jax.Array | None
    """int32[chunks, keep], ascending; None unless explicit. A chunk with fewer than `keep`
    non-zero entries fills its last slots with the chunk's size, and their values with 0."""
    values: jax.Array
    """[chunks, keep] of the format's `value_dtype`: numbers, or codes."""
    levels: jax.Array | None
    """uint16[chunks, format.levels]; None if the code has none."""


class Compressed:
    """A leaf's stand-in, which refuses to be treated as a gradient."""

    format: Format

    def _misplaced(self, *_: Any) -> NoReturn:
        raise TypeError(MISPLACED)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _misplaced


@dataclasses.dataclass(frozen=True)
class _Flattened:
    """A payload's format, and the trace and the arrays' identities and shapes when taken apart."""

    format: Format
    trace: Any = dataclasses.field(compare=False, repr=False)
    arrays: list[tuple[int, Any]] = dataclasses.field(compare=False, repr=False)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Payload(Compressed):
    """One leaf, compressed."""

    format: Format
    regions: tuple[Chunks, ...]
    """One for each of `format.regions`."""
    table: jax.Array | None = None
    """float32[format.coder.table]; None if the code has none."""
    seed: jax.Array | None = None
    """uint32[2], the same on every replica; None unless seeded."""
    mapped: bool = False
    """Whether a traced map over its arrays replaced them. optax would scale indices and codes
    without a word, and a schedule even keeps their dtypes."""

    def tree_flatten(self) -> tuple[tuple[Any, ...], _Flattened]:
        children = self.regions, self.table, self.seed
        arrays = [(id(x), getattr(x, "shape", None)) for x in jax.tree.leaves(self.regions)]
        return children, _Flattened(self.format, get_opaque_trace_state(), arrays)

    @classmethod
    def tree_unflatten(cls, old: _Flattened, children: tuple[Any, ...]) -> "Payload":
        # `jit`, `vmap` and the like put a payload together in another trace than they found it in.
        mapped = old.trace == get_opaque_trace_state() and any(
            isinstance(x, jax.core.Tracer) and x.shape == shape and id(x) != identity
            for x, (identity, shape) in zip(jax.tree.leaves(children[0]), old.arrays, strict=False)
        )
        return cls(old.format, children[0], children[1], children[2], mapped)

    def check(self) -> None:
        """Raises if arithmetic on the arrays may have spoilt indices or codes."""
        for indices, values, _ in self.regions:
            scaled = indices is not None and indices.dtype != jnp.int32
            if self.mapped or scaled or values.dtype != self.format.value_dtype:
                raise TypeError(MISPLACED)


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred(Compressed):
    """A payload that is yet to be computed, so that error feedback can fuse all of its steps."""

    format: Format
    source: jax.Array
    seed: jax.Array | None = None

    @property
    def dtype(self) -> NoReturn:
        """A schedule asks for this first."""
        self._misplaced()


@contextlib.contextmanager
def naming_the_fix() -> Iterator[None]:
    """Explains JAX's complaint when a step pairs payloads with dense state, as momentum does."""
    try:
        yield
    except ValueError as error:
        if str(Payload) in str(error):
            raise TypeError(MISPLACED) from error
        raise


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
    table = array(format.coder.table, (format.coder.table,), jnp.float32)
    return Payload(format, regions, table, array(format.indices == "seeded", (2,), jnp.uint32))
