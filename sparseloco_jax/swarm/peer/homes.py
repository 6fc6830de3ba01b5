"""Between the training thread's arrays and the anchor, wherever that lives.

Every host makes the same calls, in one order.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from sparseloco_jax import hosts
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.state import placement
from sparseloco_jax.swarm.state.anchor import Anchor
from sparseloco_jax.swarm.state.sharded import ShardedAnchor, Sparse
from sparseloco_jax.transforms.fragments import Fragment, Fragments
from sparseloco_jax.transforms.per_shard import aligned_spec

_CHUNK = 4096


class Placed:
    """The anchor of one round, laid out as the weights are."""

    def __init__(self, whole: Any) -> None:
        self.whole = whole

    def of(self, fragment: int) -> Any:
        """All of it: the programs take their fragment."""
        return self.whole

    def pin(self) -> None:
        """It stays as it is anyway."""


class OnFirstHost:
    """The anchor is whole in the first host's memory, and the others have none."""

    in_pieces = False

    def __init__(self, anchor: Anchor | None, like: Any) -> None:
        self._anchor, self._like = anchor, like

    def collect(self, payloads: Any) -> Any:
        return placement.fetch(payloads)

    def fetch(self, private: Any) -> list[np.ndarray]:
        return jax.tree.leaves(placement.fetch(private))

    def stored(self, like: Any) -> list[Any]:
        """The shapes of what `fetch` gives."""
        return jax.tree.leaves(like)

    def place(self, saved: list[np.ndarray] | None, like: Any) -> Any:
        return placement.place(saved, like)

    def blank(self, weights: Any, fragment: int) -> Any:
        """Something that programs can be compiled with, in the place of the anchor."""
        return weights

    def anchor(self) -> Placed:
        params = self._anchor and self._anchor.params
        expected = hosts.from_first(self._anchor and placement.checksum(params))
        for _ in range(2):
            if placement.checksum(placed := placement.place(params, self._like)) == expected:
                return Placed(placed)
        raise UserError("The anchor changes on its way to this peer's devices. Check the hardware.")

    def refund(self, parts: Sequence[bytes], config: dict[str, Any], fragment: int) -> Any:
        dense = self._anchor and self._anchor.decode(parts.__getitem__, config, fragment)
        return placement.place(dense, self._like)

    def trial(self) -> Any:
        return placement.place(self._anchor and self._anchor.trial(), self._like)


def piece_layout(like: Any, fragment: Fragment) -> Any:
    """The shapes of a fragment, sharded as nearly like the weights as they allow."""

    def layout(piece: Any, whole: Any) -> jax.ShapeDtypeStruct:
        sharding = whole.sharding
        if isinstance(sharding, NamedSharding) and piece.shape != whole.shape:
            spec = aligned_spec(sharding.spec, piece.shape, sharding.mesh.abstract_mesh, _CHUNK)
            sharding = sharding.update(spec=spec)
        return jax.ShapeDtypeStruct(piece.shape, jnp.float32, sharding=sharding)

    bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    return jax.tree.map(layout, jax.eval_shape(fragment.take, bare), like)


def alike(piece: Any, other: Any) -> Any:
    """On a mesh with explicit axes, arrays must be sharded alike to meet."""

    def one(x: jax.Array, y: jax.Array) -> jax.Array:
        sharding = jax.typeof(y).sharding
        return jax.reshard(x, sharding.spec) if sharding.mesh.explicit_axes else x

    return jax.tree.map(one, piece, other)


def _moved(x: jax.Array, layout: jax.ShapeDtypeStruct) -> jax.Array:
    if layout.sharding is None:
        return x
    if not x.is_fully_addressable and x.sharding.is_equivalent_to(layout.sharding, x.ndim):
        # Across hosts, device_put copies even the shards that stay where they are.
        shards = [shard.data for shard in x.addressable_shards]
        return jax.make_array_from_single_device_arrays(x.shape, layout.sharding, shards)
    with jax.set_mesh(None):
        return jax.device_put(x, layout.sharding)


@jax.jit
def _stepped(x: jax.Array, direction: jax.Array, step: jax.Array) -> jax.Array:
    return x - step * direction


class Pieces:
    """The anchor of one round, in cells. Unless it is pinned, the next round writes over it."""

    def __init__(self, home: "InCells", pieces: list[Callable[[], Any]]) -> None:
        self._home, self._pieces = home, pieces

    def of(self, fragment: int) -> Any:
        return jax.tree.map(_moved, self._pieces[fragment](), self._home.layout(fragment))

    def pin(self) -> None:
        self._home.lend()

    @functools.cached_property
    def whole(self) -> Any:
        if len(self._pieces) > 1:
            return self._home.assembled(self.of)
        self.pin()
        return self.of(0)


class InCells:
    """Each host has its devices' cells of the anchor, and saves its own shards."""

    in_pieces = True

    def __init__(self, anchor: ShardedAnchor, like: Any) -> None:
        self._anchor, self._like, self.collect = anchor, like, anchor.collect
        fragments = anchor.fragments
        of_like = functools.cache(lambda n: piece_layout(like, fragments[n]))
        self.layout = lambda number: of_like(fragments[number].like)
        shardings = [x.sharding for x in jax.tree.leaves(like)]
        named = all(isinstance(sharding, NamedSharding) for sharding in shardings)
        mesh = shardings[0].mesh.abstract_mesh if named else jax.sharding.get_abstract_mesh()

        def put(fragments: Fragments, kind: int, number: Any, whole: Any, piece: Any) -> Any:
            with jax.sharding.use_abstract_mesh(mesh):
                fragment = Fragment(fragments, kind, number)
                return fragment.put(whole, alike(piece, fragment.take(whole)))

        out = jax.tree.map(lambda x: x.sharding, like) if named else None
        self._put = jax.jit(put, static_argnums=(0, 1), donate_argnums=3, out_shardings=out)

    def fetch(self, private: Any) -> list[np.ndarray]:
        """On a CPU these are views, and JAX then copies an array rather than write over it."""
        arrays = [x for leaf in jax.tree.leaves(private) for x in _own_shards(leaf)]
        for x in arrays:
            if isinstance(x, jax.Array):
                x.copy_to_host_async()
        return [np.asarray(x) if isinstance(x, jax.Array) else np.array(x) for x in arrays]

    def stored(self, like: Any) -> list[Any]:
        return [
            jax.ShapeDtypeStruct([len(range(*span)) for span in spans], x.dtype)
            for x in jax.tree.leaves(like)
            for spans in _own_spans(x)
        ]

    def place(self, saved: list[np.ndarray] | None, like: Any) -> Any:
        """It empties `saved`, so that one leaf at a time is held twice."""

        def one(x: jax.ShapeDtypeStruct) -> jax.Array:
            assert saved
            shards = {spans: saved.pop(0) for spans in _own_spans(x)}
            if x.sharding is None:
                return jnp.array(shards.popitem()[1])

            def shard(index: Any) -> np.ndarray:
                whole = x.sharding.is_fully_addressable
                return np.array(
                    next(iter(shards.values()))[index] if whole else shards[_spans(index, x)]
                )

            return jax.make_array_from_callback(x.shape, x.sharding, shard, x.dtype)

        return jax.tree.map(one, like)

    def blank(self, weights: Any, fragment: int) -> Any:
        return _zeros(self.layout(fragment))

    def lend(self) -> None:
        for piece in self._anchor.pieces:
            piece.lent = True

    def anchor(self) -> Pieces:
        return Pieces(self, [piece.params() for piece in self._anchor.pieces])

    def assembled(self, piece_of: Callable[[int], Any]) -> Any:
        whole, fragments = _zeros(self._like), self._anchor.fragments
        for number in range(fragments.count):
            whole = self._put(fragments, fragments[number].like, number, whole, piece_of(number))
        return whole

    def refund(self, parts: Sequence[bytes], config: dict[str, Any], fragment: int) -> Any:
        return self._lazily(self._anchor.sparse(parts.__getitem__, config, fragment))

    def _lazily(self, sparse: Sparse) -> Any:
        """A tree of functions, each of which gives a dense leaf of the fragment."""

        def leaf(number: int) -> jax.Array:
            with jax.set_mesh(None):
                return _moved(sparse.leaf(number), layouts[number])

        layouts, structure = jax.tree.flatten(self.layout(sparse.fragment))
        return jax.tree.unflatten(
            structure, [functools.partial(leaf, n) for n in range(len(layouts))]
        )

    def trial(self) -> Any:
        anchor, trial = self.anchor(), self._anchor.trial

        def piece_of(number: int) -> Any:
            if trial is None or trial[0].fragment != number:
                return anchor.of(number)
            step, lazy = np.float32(trial[1]), self._lazily(trial[0])
            return jax.tree.map(lambda x, make: _stepped(x, make(), step), anchor.of(number), lazy)

        if self._anchor.fragments.count > 1:
            return self.assembled(piece_of)
        return piece_of(0) if trial else anchor.whole


def _zeros(layout: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), layout)


def _spans(index: Any, x: Any) -> tuple[tuple[int, int], ...]:
    return tuple(part.indices(n)[:2] for part, n in zip(index, x.shape, strict=True))


def _own_spans(x: Any) -> list[tuple[tuple[int, int], ...]]:
    """An array that one host has all of is saved whole, and so returns under any sharding."""
    if x.sharding is None or x.sharding.is_fully_addressable:
        return [tuple((0, n) for n in x.shape)]
    return sorted(
        {_spans(i, x) for i in x.sharding.addressable_devices_indices_map(x.shape).values()}
    )


def _own_shards(x: Any) -> list[Any]:
    if not isinstance(x, jax.Array) or x.is_fully_addressable:
        return [x]
    shards = {_spans(shard.index, x): shard.data for shard in x.addressable_shards}
    return [shards[spans] for spans in _own_spans(x)]
