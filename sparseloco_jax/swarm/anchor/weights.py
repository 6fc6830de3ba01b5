"""The anchor as the training thread sees it: laid out as the weights are.

Every host makes the same calls, in one order.
"""

import ctypes
import functools
import platform
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from sparseloco_jax.swarm.anchor.anchor import Anchor, Decoded
from sparseloco_jax.transforms.fragments import Fragment, Fragments
from sparseloco_jax.transforms.per_shard import aligned_spec

_CHUNK = 4096
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def shapes(tree: Any) -> Any:
    """With dtypes and shardings. Unlike the tree, they survive donation."""

    def shape(x: Any) -> jax.ShapeDtypeStruct:
        x = x if hasattr(x, "dtype") else jnp.asarray(x)
        # An array that was never put on a device of its own must stay free to follow others.
        sharding = getattr(x, "sharding", None) if getattr(x, "committed", True) else None
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(shape, tree)


def fragment_layout(like: Any, fragment: Fragment) -> Any:
    """The shapes of a fragment, sharded as nearly like the weights as they allow."""

    def layout(part: Any, whole: Any) -> jax.ShapeDtypeStruct:
        sharding = whole.sharding
        if isinstance(sharding, NamedSharding) and part.shape != whole.shape:
            spec = aligned_spec(sharding.spec, part.shape, sharding.mesh.abstract_mesh, _CHUNK)
            sharding = sharding.update(spec=spec)
        return jax.ShapeDtypeStruct(part.shape, jnp.float32, sharding=sharding)

    bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    return jax.tree.map(layout, jax.eval_shape(fragment.take, bare), like)


def alike(tree: Any, other: Any) -> Any:
    """On a mesh with explicit axes, arrays must be sharded alike to meet."""

    def one(x: jax.Array, y: jax.Array) -> jax.Array:
        sharding = jax.typeof(y).sharding
        return jax.reshard(x, sharding.spec) if sharding.mesh.explicit_axes else x

    return jax.tree.map(one, tree, other)


def moved(x: jax.Array, layout: jax.ShapeDtypeStruct) -> jax.Array:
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


def _zeros(layout: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), layout)


class AnchorView:
    """The anchor of one round. Unless it is pinned, the next round writes over it."""

    def __init__(self, weights: "Weights", anchor: Anchor) -> None:
        self._weights, self._held, self.pinned = weights, anchor.by_fragment, False
        self._fragments = [held.params() for held in self._held]

    def of(self, fragment: int) -> Any:
        return jax.tree.map(moved, self._fragments[fragment](), self._weights.layout(fragment))

    def pin(self) -> None:
        self.pinned = True
        for held in self._held:
            held.lent = True

    @functools.cached_property
    def whole(self) -> Any:
        if len(self._fragments) > 1:
            return self._weights.assembled(self.of)
        self.pin()
        return self.of(0)


class Weights:
    """Between an anchor's cells, and float32 arrays that are sharded as `like` is."""

    def __init__(self, anchor: Anchor, like: Any) -> None:
        self._anchor, fragments = anchor, anchor.fragments
        self._like = like = jax.tree.map(lambda x: x.update(dtype=np.float32), like)
        of_like = functools.cache(lambda n: fragment_layout(like, fragments[n]))
        self.layout = lambda number: of_like(fragments[number].like)
        shardings = [x.sharding for x in jax.tree.leaves(like)]
        named = all(isinstance(sharding, NamedSharding) for sharding in shardings)
        mesh = shardings[0].mesh.abstract_mesh if named else jax.sharding.get_abstract_mesh()

        def put(fragments: Fragments, kind: int, number: Any, whole: Any, part: Any) -> Any:
            with jax.sharding.use_abstract_mesh(mesh):
                fragment = Fragment(fragments, kind, number)
                return fragment.put(whole, alike(part, fragment.take(whole)))

        out = jax.tree.map(lambda x: x.sharding, like) if named else None
        self._put = jax.jit(put, static_argnums=(0, 1), donate_argnums=3, out_shardings=out)

    def anchor(self) -> AnchorView:
        return AnchorView(self, self._anchor)

    def zeros(self, fragment: int) -> Any:
        return _zeros(self.layout(fragment))

    def trim(self) -> None:
        """glibc keeps freed blocks of up to 32 MB, for each thread apart. A large model's shards
        and parts are often that small, and a host would hold several times their size."""
        if _GLIBC and self._anchor.cells > 1:
            _GLIBC.malloc_trim(0)

    def assembled(self, fragment_of: Callable[[int], Any]) -> Any:
        whole, fragments = _zeros(self._like), self._anchor.fragments
        for number in range(fragments.count):
            whole = self._put(fragments, fragments[number].like, number, whole, fragment_of(number))
        return whole

    def decoded(self, parts: Sequence[bytes], *rest: Any) -> Any:
        """`Anchor.decoded`, as a tree of functions that each give a dense leaf of the fragment."""
        return self._lazily(self._anchor.decoded(parts.__getitem__, *rest))

    def _lazily(self, decoded: Decoded) -> Any:
        def leaf(number: int) -> jax.Array:
            with jax.set_mesh(None):
                return moved(decoded.leaf(number), layouts[number])

        layouts, tree = jax.tree.flatten(self.layout(decoded.fragment))
        return jax.tree.unflatten(tree, [functools.partial(leaf, n) for n in range(len(layouts))])

    def trial(self) -> Any:
        """The anchor, with a step along the payload that it is trying out."""
        anchor, trial = self.anchor(), self._anchor.trial

        def fragment_of(number: int) -> Any:
            if trial is None or trial[0].fragment != number:
                return anchor.of(number)
            step, lazy = np.float32(trial[1]), self._lazily(trial[0])
            return jax.tree.map(lambda x, make: _stepped(x, make(), step), anchor.of(number), lazy)

        if self._anchor.fragments.count > 1:
            return self.assembled(fragment_of)
        return fragment_of(0) if trial else anchor.whole
