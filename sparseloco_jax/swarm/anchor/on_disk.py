"""An anchor in files, for a reader with no room for it in memory."""

import math
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.anchor import summing
from sparseloco_jax.swarm.anchor.anchor import Anchor, MethodOf
from sparseloco_jax.swarm.anchor.arrays import CellArrays, Shards
from sparseloco_jax.swarm.anchor.cells import Group, Spread


def _mapped(folder: Path, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """Zeros in a file without a name, which lasts as long as they do."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    size = max(int(ends[-1]), 1)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            # A mapped file that outgrows its disk ends the process, with no error to catch.
            if sys.platform == "linux":
                os.posix_fallocate(file.fileno(), 0, 4 * size)
            flat = np.memmap(file, np.float32, "r+", shape=size)
    except OSError as error:
        raise UserError(f"Cannot write the anchor to {folder}: {error.strerror}.") from None
    return [x.reshape(shape) for x, shape in zip(np.split(flat, ends), shapes, strict=False)]


class _Filed(CellArrays):
    """A cell at a time visits the device."""

    def __init__(self, folder: Path, *plan: Any) -> None:
        super().__init__(*plan)
        self._folder = folder

    def clear(self) -> None:
        self.arrays = []  # Frees the last file first.
        shapes = [
            s for s, count in zip(self.shapes, self.counts, strict=True) for _ in range(count)
        ]
        arrays: Any = iter(_mapped(self._folder, shapes))
        self.arrays = [[{None: next(arrays)} for _ in range(count)] for count in self.counts]

    def write(self, shards: Shards, leaf: int, group: Group, cell: Any) -> None:
        self._cell(shards, leaf, group)[...] = cell

    def step(self, leaf: int, group: Group, format: Any, over: str, *arguments: Any) -> jax.Array:
        (terms, addends), zero = arguments, np.int32(0)
        old = [jnp.array(self._cell(shards, leaf, group)) for shards in self.arrays[leaf]]
        new, moved = summing.step_cell(format, over, 0, old, zero, terms, zero, addends)
        for shards, cell in zip(self.arrays[leaf], new, strict=True):
            self.write(shards, leaf, group, cell)
        return moved


class AnchorOnDisk(Anchor):
    """It follows a swarm from a snapshot, and can neither found one nor contribute."""

    def __init__(
        self, like: Any, method_of: MethodOf, config: dict[str, Any], cells: int, folder: Path
    ) -> None:
        self._folder = folder
        super().__init__(like, method_of, config, Spread([None], 0), cells, folder)
        weights = sum(4 * x.size for x in jax.tree.leaves(like))
        # Before the download. Fragments are put together in a copy, and the reader writes another.
        needed = sum(self.snapshot_limits) + (2 if self.by_fragment[1:] else 1) * weights
        if needed > (free := shutil.disk_usage(folder).free):
            raise UserError(
                f"The anchor and its copy need {needed / 1e9:.3g} GB in {folder}, and "
                f"{free / 1e9:.3g} GB are free. Choose an --out, or a TMPDIR, on another disk."
            )

    def _arrays(self, *plan: Any) -> CellArrays:
        return _Filed(self._folder, *plan)

    @property
    def params(self) -> Any:
        """NumPy arrays that are mapped from files."""
        fragments = [held.params()() for held in self.by_fragment]
        if not fragments[1:]:
            return fragments[0]
        leaves, structure = jax.tree.flatten(self._like)
        whole = jax.tree.unflatten(structure, _mapped(self._folder, [x.shape for x in leaves]))
        for number, fragment in enumerate(fragments):
            self.fragments[number].write(whole, fragment)
        return whole
