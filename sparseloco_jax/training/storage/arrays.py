"""A tree of sharded arrays in a checkpoint: one array for each leaf, named by its path."""

import uuid
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jax import lax

from sparseloco_jax.errors import UserError
from sparseloco_jax.training.storage import blocks
from sparseloco_jax.training.storage.damage import Altered, read_on_all_hosts
from sparseloco_jax.training.storage.ownership import Place
from sparseloco_jax.training.storage.s3_paths import S3Path

_SAVE_SECONDS = 7 * 86_400
"""Orbax's own limit is 20 minutes, less than a large checkpoint can need. A dead host is noticed
by its heartbeat."""


class Writer(Protocol):
    """Writes arrays to `PATH/state` and a record to `PATH/record/metadata`, in the background."""

    def save(self, path: Any, arrays: dict[str, jax.Array], record: dict[str, Any]) -> None: ...
    def wait_until_finished(self) -> None: ...
    def close(self) -> None: ...


class _OrbaxWriter:
    def __init__(self) -> None:
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), _SAVE_SECONDS)
        self.wait_until_finished, self.close = self._orbax.wait_until_finished, self._orbax.close

    def save(self, path: Any, arrays: dict[str, jax.Array], record: dict[str, Any]) -> None:
        items = {"state": ocp.args.PyTreeSave(arrays), "record": ocp.args.JsonSave(record)}
        self._orbax.save(path, args=ocp.args.Composite(**items))


def writer(root: Place) -> Writer:
    return blocks.S3Writer(_SAVE_SECONDS) if isinstance(root, S3Path) else _OrbaxWriter()


def named(tree: Any) -> dict[str, Any]:
    """Empty arrays are left out, since Orbax refuses them."""
    leaves = [(path, leaf) for path, leaf in jax.tree.leaves_with_path(tree) if leaf.size]
    arrays = {jax.tree_util.keystr(path, simple=True, separator="-"): x for path, x in leaves}
    if len(arrays) < len(leaves):
        raise UserError("Two parameters have one name once their keys are joined by '-'.")
    return arrays


def _words(x: jax.Array) -> jax.Array:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag], -1)
    if x.dtype == bool:
        return x.astype(jnp.uint32)
    unsigned = jnp.dtype(f"uint{min(jax.dtypes.itemsize_bits(x.dtype), 32)}")
    return lax.bitcast_convert_type(x, unsigned).astype(jnp.uint32)


@jax.jit
def _checksums(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    def checksum(x: jax.Array) -> jax.Array:
        words = _words(jax.device_put(x, jax.memory.Space.Device))
        for axis in range(words.ndim):
            words *= 2 * lax.broadcasted_iota(jnp.uint32, words.shape, axis) + 1
        return jnp.sum(words, dtype=jnp.uint32)

    return jax.tree.map(checksum, arrays)


def checksums(arrays: dict[str, jax.Array]) -> dict[str, int]:
    """A sum of each array's words, weighted by position. It does not depend on the sharding."""
    return jax.tree.map(int, jax.device_get(_checksums(arrays)))


def _restore(path: Place, names: dict[str, Any]) -> dict[str, jax.Array]:
    if isinstance(path, S3Path) and (path / "_METADATA").exists():
        raise OSError("Orbax wrote it, and cannot read from S3. Copy it back to a disk")
    if isinstance(path, S3Path) or (path / blocks.MARK).exists():
        return blocks.read(path, names)
    # With no barrier between the hosts, one that fails leaves none of the others waiting.
    alone = ocp.options.MultiprocessingOptions(
        host := jax.process_index(), {host}, uuid.uuid4().hex
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    how = ocp.checkpoint_utils.construct_restore_args(names)
    args = ocp.args.PyTreeRestore(names, restore_args=how, partial_restore=True)
    return handler.restore(path, args=args)


def read(path: Place, wanted: Any, expected: dict[str, int]) -> Any:
    """The arrays that `wanted` gives the shapes and shardings of, once their checksums match."""
    names = named(wanted)
    arrays = read_on_all_hosts(lambda: _restore(path, names), path)
    for name, checksum in checksums(arrays).items():
        if checksum != expected.get(name):
            raise Altered(f"{name} does not match its checksum")
    found = (arrays[name] for name in names)
    return jax.tree.map(
        lambda x: next(found) if x.size else jnp.zeros(x.shape, x.dtype, device=x.sharding), wanted
    )
