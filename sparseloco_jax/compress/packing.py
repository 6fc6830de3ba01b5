"""Payloads as uint32 words of a fixed shape: what crosses a collective.

Each chunk is one row of words, made of whole-word fields in this order:

    slots    per kept value, the low bits of its index and then its code, as bit planes
    floats   the values, when they are not coded
    high     the high bits of the indices, in unary (Elias-Fano); an unused slot sets no bit
    levels   12 bits each, as bit planes

Bit plane b holds bit b of every number in turn, so no number straddles two words.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sparseloco_jax.compress import bits
from sparseloco_jax.compress.codes.interface import LEVEL_BITS
from sparseloco_jax.compress.payload import Chunks, Format
from sparseloco_jax.compress.tiling import Region


class Layout(NamedTuple):
    """The width of a slot's two parts, in bits, and the length of each field, in words."""

    low_bits: int
    code_bits: int
    fields: tuple[int, int, int, int]

    @property
    def words(self) -> int:
        return sum(self.fields)


def layout(format: Format, region: Region) -> Layout:
    explicit = format.indices == "explicit"
    low = (region.size // region.keep).bit_length() - 1 if explicit else 0
    code = format.bits if format.value_dtype == jnp.uint8 else 0
    slots = region.keep * (low + code)
    floats = 0 if code else region.keep * format.bits
    high = region.keep + ((region.size - 1) >> low) if explicit else 0
    levels = format.levels * LEVEL_BITS
    words = bits.words_for
    return Layout(low, code, (words(slots), words(floats), words(high), words(levels)))


def _to_planes(numbers_NxK: jax.Array, width: int) -> jax.Array:
    shifts = jnp.arange(width, dtype=jnp.uint32)[None, :, None]
    planes = (numbers_NxK.astype(jnp.uint32)[:, None, :] >> shifts) & 1
    return bits.to_words(planes.reshape(len(planes), width * numbers_NxK.shape[1]))


def _from_planes(words_NxW: jax.Array, count: int, width: int) -> jax.Array:
    if count % 32:
        planes = bits.from_words(words_NxW, count * width).reshape(len(words_NxW), width, count)
        shifts = jnp.arange(width, dtype=jnp.uint32)[None, :, None]
        return jnp.sum(planes << shifts, axis=1, dtype=jnp.uint32).astype(jnp.int32)
    # Planes of whole words need no sum, which lets a CPU unpack several numbers at once.
    numbers = jnp.zeros((len(words_NxW), count // 32, 32), jnp.uint32)
    for bit in range(width):
        plane = words_NxW[:, bit * count // 32 : (bit + 1) * count // 32, None]
        numbers |= ((plane >> bits.iota(32, plane, jnp.uint32)) & 1) << bit
    return numbers.reshape(len(words_NxW), count).astype(jnp.int32)


def pack(chunks: Chunks, format: Format, region: Region) -> jax.Array:
    """uint32[chunks, layout.words]."""
    low_bits, code_bits, (_, float_words, high_words, _) = layout(format, region)
    indices, values, levels = chunks
    slots = jnp.zeros(values.shape, jnp.int32)
    if indices is not None:
        slots |= indices & (2**low_bits - 1)
    if code_bits:
        slots |= values.astype(jnp.int32) << low_bits
    fields = [_to_planes(slots, low_bits + code_bits)]
    if format.bits == 16:
        values = jnp.pad(values, ((0, 0), (0, region.keep % 2))).reshape(-1, float_words, 2)
    if float_words:
        fields.append(lax.bitcast_convert_type(values, jnp.uint32))
    if indices is not None:
        position = (indices >> low_bits) + bits.iota(region.keep, indices)
        position = jnp.where(indices < region.size, position, 32 * high_words)
        fields.append(bits.set_bits(position, high_words))
    if levels is not None:
        fields.append(_to_planes(levels, LEVEL_BITS))
    return jnp.concatenate(fields, axis=1)


def unpack(words_NxW: jax.Array, format: Format, region: Region) -> Chunks:
    """The inverse of `pack`."""
    low_bits, code_bits, fields = layout(format, region)
    slot_words, float_words, high_words, level_words = lax.split(words_NxW, fields, axis=1)
    slots = _from_planes(slot_words, region.keep, low_bits + code_bits)
    indices = levels = None
    if format.indices == "explicit":
        position, exists = bits.find_bits(high_words, region.keep)
        high = position - bits.iota(region.keep, position)
        indices = jnp.where(exists, (high << low_bits) | (slots & (2**low_bits - 1)), region.size)
    if code_bits:
        values = (slots >> low_bits).astype(jnp.uint8)
    else:
        values = lax.bitcast_convert_type(float_words, format.value_dtype)
        values = values.reshape(len(values), -1)[:, : region.keep]
    if format.levels:
        levels = _from_planes(level_words, format.levels, LEVEL_BITS).astype(jnp.uint16)
    return Chunks(indices, values, levels)
