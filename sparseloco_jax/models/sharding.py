"""How one replica's weights and activations lie on its devices.

Weights rest in shards, and are gathered just to be used. Of the mesh's axes,

- "fsdp" shares out the sequences and the weights;
- "data" does too, but the trainer gathers and sums across it only once in a step;
- "expert" does too, but experts stay where they are, and tokens travel to them;
- "tensor" cuts the matrices, whose parts stay where they are and all see the same sequences.

The functions for activations read the mesh from `jax.set_mesh`, and add nothing to the program
unless it has one of these as an automatic axis of more than one device.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.lax import with_sharding_constraint
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

DATA, FSDP, EXPERT, TENSOR = "data", "fsdp", "expert", "tensor"
SEQUENCES = DATA, EXPERT, FSDP
"""The axes that share out a batch."""
ROWS, COLUMNS = -2, -1
"""The axes along which "tensor" may cut a matrix."""
GATHERED = "gathered"
"""The name by which `jax.checkpoint` knows whole weights."""
_TILE = 64


class Ways(NamedTuple):
    """The devices of one replica along each axis, from the slowest links to the fastest."""

    data: int = 1
    fsdp: int = 1
    expert: int = 1
    tensor: int = 1

    @classmethod
    def of(cls, mesh: Mesh | AbstractMesh) -> "Ways":
        return cls(*(mesh.shape.get(name, 1) for name in cls._fields))

    @property
    def devices(self) -> int:
        return math.prod(self)

    @property
    def batch(self) -> int:
        """The shares into which a batch is dealt."""
        return self.devices // self.tensor

    @property
    def of_model(self) -> dict[str, int]:
        """Those that only a built-in model knows, as keywords, where they are in use."""
        return {name: getattr(self, name) for name in (EXPERT, TENSOR) if getattr(self, name) > 1}

    def __str__(self) -> str:
        return (
            " × ".join(f"{n} {size}" for n, size in self._asdict().items() if size > 1) or "fsdp 1"
        )


def _entry(names: Iterable[str]) -> Any:
    names = tuple(names)
    return names[0] if len(names) == 1 else names or None


def names_in(entry: Any) -> tuple[str, ...]:
    """The mesh's axes in one entry of a spec."""
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def _renamed(spec: P, new: Callable[[str], Iterable[str]]) -> P:
    return P(*(_entry(name for old in names_in(entry) for name in new(old)) for entry in spec))


def split(
    shape: tuple[int, ...],
    fsdp: int,
    expert: int = 1,
    tensor: int = 1,
    *,
    cut: int | None = None,
    of_experts: bool = False,
) -> P:
    """How an array lies on so many devices. `cut` is its axis for "tensor", if it has one.

    Shards hold whole 64×64 tiles wherever they can, so that each device can compress its own.
    """
    sizes, names = list(shape), [list[str]() for _ in shape]
    sharing = {EXPERT: expert, FSDP: fsdp}

    def divide(axis: int, ways: dict[str, int]) -> None:
        sizes[axis] //= math.prod(ways.values())
        names[axis] += [name for name in ways if ways[name] > 1]

    if cut is not None and shape[cut] % tensor == 0:
        divide(cut, {TENSOR: tensor})
    if of_experts:
        divide(0, {EXPERT: sharing.pop(EXPERT)})
    shards = math.prod(sharing.values())
    stacks = [i for i, n in enumerate(sizes[:-2]) if n % shards == 0]
    fits = [i for unit in (_TILE, 1) for i, n in enumerate(sizes) if n % (unit * shards) == 0]
    for axis in (stacks + fits)[:1]:
        divide(axis, sharing)
    return P(*map(_entry, names))


def resting(specs: Callable[..., Any], ways: Ways, *, across_data: bool = True) -> Any:
    """A model's `specs` on a whole replica: "data" cuts further what "fsdp" has cut."""
    shared = [FSDP] * (ways.fsdp > 1 or ways.data == 1) + [DATA] * (ways.data > 1 and across_data)
    return jax.tree.map(
        lambda spec: _renamed(spec, lambda name: shared if name == FSDP else [name]),
        specs(ways.data * ways.fsdp, **ways.of_model),
    )


def batch_axes(mesh: Mesh | AbstractMesh) -> Any:
    """The entry of a spec for an axis of sequences."""
    return _entry(name for name in SEQUENCES if name in mesh.axis_names)


def traced_axes() -> dict[str, int]:
    """The traced mesh's. Where there is no axis "replica", "data" is a user's name for that."""
    sizes = dict(jax.sharding.get_abstract_mesh().shape)
    return {name: size for name, size in sizes.items() if name != DATA or "replica" in sizes}


def automatic(*names: str) -> dict[str, int]:
    """The sizes of those of these axes that the compiler divides the traced program over."""
    auto, sizes = jax.sharding.get_abstract_mesh().auto_axes, traced_axes()
    return {n: sizes[n] for n in names if n in auto and sizes.get(n, 1) > 1}


def is_sharded() -> bool:
    return bool(automatic(*Ways._fields))


def between_cpu_hosts() -> bool:
    """Whether collectives may pass through Gloo, which has faults of its own."""
    return jax.process_count() > 1 and jax.default_backend() == "cpu"


def batch_shards() -> int:
    return math.prod(automatic(*SEQUENCES).values())


def spec_of(*axes: Any) -> P:
    """A spec in the traced program: without the axes that the compiler does not divide over."""
    return _renamed(P(*axes), automatic)


def constrained(x: jax.Array, *axes: Any) -> jax.Array:
    return with_sharding_constraint(x, spec_of(*axes)) if is_sharded() else x


def shard_batch(x: jax.Array) -> jax.Array:
    """Keeps the leading axis of an activation spread over the devices."""
    return constrained(x, SEQUENCES)


def resting_spec(shape: tuple[int, ...], cut: int | None = None, of_experts: bool = False) -> P:
    """Of a built-in model's weight, in the traced program."""
    ways = Ways(traced_axes().get(DATA, 1), **automatic(FSDP, EXPERT, TENSOR))
    return spec_of(
        *resting(lambda n, **more: split(shape, n, **more, cut=cut, of_experts=of_experts), ways)
    )


def used_spec(shape: tuple[int, ...], cut: int | None) -> P:
    """Of a weight that has been gathered."""
    return _renamed(resting_spec(shape, cut), lambda name: [name] * (name == TENSOR))


def gather(weight: jax.Array, dtype: DTypeLike, cut: int | None = None) -> jax.Array:
    """The weight on every device, but for its `cut`. It is cast before it travels."""
    weight = weight.astype(dtype)
    if not is_sharded():
        return weight
    weight = with_sharding_constraint(weight, resting_spec(weight.shape, cut))
    return checkpoint_name(with_sharding_constraint(weight, used_spec(weight.shape, cut)), GATHERED)


def project(
    x_BxTxI: jax.Array,
    weight: jax.Array,
    cut: int | None = None,
    *,
    transposed: bool = False,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`x @ weight`, or `x @ weight.T`, in the type of `x`."""
    # With a single row axis, XLA's CPU backend needs far fewer transposed copies.
    rows, whole = x_BxTxI.reshape(-1, x_BxTxI.shape[-1]), gather(weight, x_BxTxI.dtype, cut)
    formula = "ni,oi->no" if transposed else "ni,io->no"
    out = jnp.einsum(formula, rows, whole, preferred_element_type=out_dtype)
    outputs = used_spec(weight.shape, cut)[ROWS if transposed else COLUMNS]
    out = out.reshape(*x_BxTxI.shape[:-1], -1)
    return constrained(out, *[SEQUENCES, *[None] * out.ndim][: out.ndim - 1], outputs)


def embed(table_VxD: jax.Array, tokens_BxT: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rows of the table. Their gradients add up in float32, as frequent tokens need."""
    columns = TENSOR, *SEQUENCES
    if table_VxD.shape[1] % math.prod(automatic(*columns).values()):
        return shard_batch(constrained(table_VxD)[tokens_BxT].astype(dtype))
    # Each device looks up its own columns for all tokens, so none holds the whole table. Cut by
    # rows, it would crash XLA's partitioner where another axis is manual.
    x_BxTxD = constrained(table_VxD, None, columns)[constrained(tokens_BxT)].astype(dtype)
    x_BxTxD = constrained(constrained(x_BxTxD, None, None, columns), SEQUENCES, None, TENSOR)
    return shard_batch(x_BxTxD)
