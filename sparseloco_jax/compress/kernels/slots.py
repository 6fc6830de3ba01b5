"""A chunk's kept entries, as the kernels of both platforms give and take them."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from sparseloco_jax.compress import packing
from sparseloco_jax.compress.codes.interface import LEVEL_BITS
from sparseloco_jax.compress.payload import Chunks, Format

SIDE = 64
SIZE = SIDE * SIDE
_CODE_SHIFT, _LEVEL_SHIFT = 13, 16


def join(
    slot: jax.Array, indices: jax.Array, codes: jax.Array, levels: Sequence[jax.Array]
) -> jax.Array:
    """A slot leaves a kernel as one number: its index, its code, and in the first slots a level."""
    slots = indices | (codes << _CODE_SHIFT)
    for number, level in enumerate(levels):
        slots |= jnp.where(slot == number, level << _LEVEL_SHIFT, 0)
    return slots


def split(slots: jax.Array, format: Format) -> Chunks:
    """The inverse of `join`, for all full tiles."""
    slots = slots.reshape(-1, slots.shape[-1])
    indices = slots[:, : format.k] & (2**_CODE_SHIFT - 1)
    codes = (slots[:, : format.k] & (2**_LEVEL_SHIFT - 1)) >> _CODE_SHIFT
    levels = slots[:, : format.levels] >> _LEVEL_SHIFT
    return Chunks(indices, codes.astype(jnp.uint8), levels.astype(jnp.uint16))


def levels_in(word: Callable[[int], jax.Array], format: Format) -> list[jax.Array]:
    """The levels of a packed chunk whose i-th int32 word is `word(i)`."""
    first = sum(packing.layout(format, format.regions[0]).fields[:-1])

    def level(which: int) -> jax.Array:
        places = range(which, format.levels * LEVEL_BITS, format.levels)
        planes = [(word(first + p // 32) >> (p % 32)) & 1 for p in places]
        return sum((bit << plane for plane, bit in enumerate(planes[1:], 1)), planes[0])

    return [level(which) for which in range(format.levels)]
