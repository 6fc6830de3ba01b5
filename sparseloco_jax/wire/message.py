"""A whole message: its frame, and the order of its streams."""

import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparseloco_jax.compress.payload import Chunks, Format, Payload, is_compressed, template
from sparseloco_jax.compress.tiling import Region
from sparseloco_jax.wire import entropy, fields
from sparseloco_jax.wire.reader import Reader, WireError

MAGIC = b"SLW"
VERSION = 1
_HEAD = struct.Struct("<3sBI")
_STREAMS = 5
_FIRST_LEVEL = np.array([0x780])
"""2**-7: what the first chunk's first level is measured from."""


def describe(like: Any) -> str:
    """All that sender and receiver must agree on: a line for each leaf."""

    def line(leaf: Any) -> str:
        if not is_compressed(leaf):
            return f"{'x'.join(map(str, leaf.shape))} {np.dtype(leaf.dtype).name}\n"
        f = leaf.format
        shape = "x".join(map(str, f.shape))
        return f"{shape} {f.code} {f.bits} {f.indices} {f.k} {f.chunk_size} {f.basis}\n"

    return "".join(map(line, _flatten(like)[0]))


def largest_size(like: Any) -> int:
    """No valid message for the template has more bytes."""
    size = _HEAD.size + _STREAMS * entropy.TABLE_BYTES + 16
    for leaf in _flatten(like)[0]:
        if not is_compressed(leaf):
            size += math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize
            continue
        # Table and seed; then each number's worst cost, and a byte for the coder's rounding.
        size += 4 * 256 + 8
        for region in leaf.format.regions:
            numbers = region.chunks * (1 + 2 * region.keep + leaf.format.levels)
            size += numbers * (entropy.MOST_BYTES + 1)
    return size


def dumps(payloads: Any) -> bytes:
    """A tree of payloads, or of dense arrays, as one versioned and checksummed message.

    >>> compressor = optax.chain(sl.chunked_top_k(), sl.quantize())
    >>> leaf = jnp.sin(jnp.arange(4096.0)).reshape(64, 64)
    >>> payloads, _ = compressor.update(leaf, compressor.init(leaf))
    >>> back = sl.wire.loads(sl.wire.dumps(payloads), like=payloads)
    >>> bool((sl.decode(back) == sl.decode(payloads)).all())
    True

    Raises:
      WireError: for payloads that `loads` would refuse, such as non-finite ones.
    """
    leaves = _flatten(payloads)[0]
    floats: list[bytes] = []
    unused, gaps, codes, firsts, rises = ([np.zeros(0, np.int32)] for _ in range(_STREAMS))
    for leaf in leaves:
        if not is_compressed(leaf):
            floats.append(_finite(np.asarray(leaf)).tobytes())
            continue
        leaf, format = _checked(leaf), leaf.format
        if leaf.seed is not None:
            floats.append(leaf.seed.tobytes())
        if leaf.table is not None:
            floats.append(_finite(leaf.table).tobytes())
        for (indices, values, levels), region in zip(leaf.regions, format.regions, strict=True):
            used = None
            if indices is not None:
                unused_N, region_gaps = fields.to_gaps(indices, region)
                used = fields.used_slots(unused_N, region)
                unused.append(unused_N)
                gaps.append(region_gaps)
            if format.value_dtype == np.uint8:
                codes.append(_codes(fields.of_used(values, used), format))
            else:
                floats.append(_finite(values).tobytes())
            if levels is not None:
                fields.check_levels(levels, format)
                firsts.append(levels[:, 0])
                rises.append(fields.to_differences(levels).ravel())
    firsts = [fields.to_differences(np.concatenate([_FIRST_LEVEL, *firsts]))]
    coded = entropy.write([np.concatenate(s) for s in (unused, gaps, codes, firsts, rises)])
    body = b"".join([_HEAD.pack(MAGIC, VERSION, _fingerprint(leaves)), *floats, coded])
    return body + struct.pack("<I", zlib.crc32(body))


def loads(data: bytes, like: Any) -> Any:
    """The payloads that `dumps` wrote, held in NumPy arrays.

    Every size comes from the template, never from `data`.

    Args:
      data: the message.
      like: payloads of the same formats, or their `jax.eval_shape`.

    Raises:
      WireError: if `data` is truncated, altered, oversized or made for another template, or holds
        an index out of range or a number that is not finite.
    """
    leaves, structure = _flatten(like)
    reader = _open(memoryview(data), leaves)
    plain = [_read_plain(reader, leaf) for leaf in leaves]
    regions = [(p.format, r) for p in leaves if is_compressed(p) for r in p.format.regions]
    decoded = _read_regions(entropy.StreamDecoder(reader, _STREAMS), regions)

    def assemble(leaf: Any, plain: Any) -> Any:
        if not is_compressed(leaf):
            return plain
        seed, table, floats = plain
        chunks = [next(decoded) for _ in leaf.format.regions]
        if floats:
            chunks = [c._replace(values=v) for c, v in zip(chunks, floats, strict=True)]
        return Payload(leaf.format, tuple(chunks), table, seed)

    return structure.unflatten(list(map(assemble, leaves, plain)))


def _flatten(tree: Any) -> tuple[list[Any], Any]:
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_compressed)
    for leaf in leaves:
        dtype = getattr(leaf, "dtype", None)
        if not (is_compressed(leaf) or (dtype is not None and jnp.issubdtype(dtype, jnp.floating))):
            kind = type(leaf).__name__ if dtype is None else dtype
            raise TypeError(f"The wire carries payloads and floating-point arrays, not {kind}.")
    return leaves, structure


def _fingerprint(leaves: Sequence[Any]) -> int:
    return zlib.crc32(describe(leaves).encode())


def _checked(payload: Payload) -> Any:
    """The payload on the host, once its arrays are known to fit its format."""
    found, expected = (
        [(x.shape, x.dtype) for x in jax.tree.leaves(p)]
        for p in (payload, template(payload.format))
    )
    if found != expected:
        raise WireError(
            f"A payload for shape {payload.format.shape} holds {found}, not {expected}. "
            "Pass one replica's payloads, as the compressor returned them."
        )
    return jax.tree.map(np.asarray, payload)


def _finite(x: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # A signalling NaN in bfloat16 would warn.
        if not np.isfinite(x).all():
            raise WireError("A value is not finite.")
    return x


def _codes(codes: np.ndarray, format: Format) -> np.ndarray:
    if int(codes.max(initial=0)) >= 2**format.bits:
        raise WireError(f"A code does not fit in {format.bits} bits.")
    return codes


def _open(data: memoryview, leaves: Sequence[Any]) -> Reader:
    """Checks the frame, and gives what is inside it."""
    if len(data) < _HEAD.size + 4:
        raise WireError("The message ends too early.")
    magic, version, fingerprint = _HEAD.unpack_from(data)
    if magic != MAGIC:
        raise WireError("This is not a message of sparseloco-jax.")
    if version != VERSION:
        raise WireError(f"The message has version {version}, and this release reads {VERSION}.")
    if fingerprint != _fingerprint(leaves):
        raise WireError("The message was made for other shapes or another compressor.")
    if len(data) > largest_size(leaves):
        raise WireError("The message is larger than any that fits the template.")
    if struct.pack("<I", zlib.crc32(data[:-4])) != data[-4:]:
        raise WireError("The message is truncated or altered: its checksum does not match.")
    return Reader(data[_HEAD.size : -4])


def _read_plain(reader: Reader, leaf: Any) -> Any:
    """What is stored uncoded: a dense leaf, or a payload's seed, table and float values."""

    def floats(dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
        return _finite(reader.array(dtype, math.prod(shape)).reshape(shape).copy())

    if not is_compressed(leaf):
        return floats(leaf.dtype, leaf.shape)
    format = leaf.format
    seed = reader.array("<u4", 2).copy() if format.indices == "seeded" else None
    table = floats("<f4", (format.coder.table,)) if format.coder.table else None
    if format.value_dtype == np.uint8:
        return seed, table, []
    return seed, table, [floats(format.value_dtype, (r.chunks, r.keep)) for r in format.regions]


def _read_regions(
    decoder: entropy.StreamDecoder, regions: Sequence[tuple[Format, Region]]
) -> Iterator[Chunks]:
    """Every region's indices, codes and levels, all checked before the first is returned."""

    def read(counts: Sequence[int]) -> list[np.ndarray]:
        return split(decoder.read(sum(counts)), counts)

    def split(numbers: np.ndarray, counts: Sequence[int]) -> list[np.ndarray]:
        return np.split(numbers, np.cumsum(counts[:-1], dtype=np.int64))

    unused = read([r.chunks * (f.indices == "explicit") for f, r in regions])
    sent = []
    for (_, region), unused_N in zip(regions, unused, strict=False):
        if unused_N.max(initial=0) > region.keep:
            raise WireError("A chunk has more unused slots than slots.")
        sent.append(region.chunks * region.keep - int(unused_N.sum()))
    gaps = read([n * (f.indices == "explicit") for n, (f, _) in zip(sent, regions, strict=True)])
    codes = read([n * (f.value_dtype == np.uint8) for n, (f, _) in zip(sent, regions, strict=True)])
    with_levels = [r.chunks * (f.levels > 0) for f, r in regions]
    firsts = fields.from_differences(_FIRST_LEVEL, decoder.read(sum(with_levels)))[1:]
    rises = read([r.chunks * max(f.levels - 1, 0) for f, r in regions])
    decoder.finish()

    chunks = []
    for n, first_N in enumerate(split(firsts, with_levels)[: len(regions)]):
        format, region = regions[n]
        used = fields.used_slots(unused[n], region)
        indices: Any = None
        values: Any = None
        levels: Any = None
        if format.indices == "explicit":
            indices = fields.from_gaps(gaps[n], used, region)
        if format.value_dtype == np.uint8:
            values = fields.in_slots(_codes(codes[n], format).astype(np.uint8), used, region)
        if format.levels:
            rises_NxL = rises[n].reshape(region.chunks, format.levels - 1)
            levels = fields.from_differences(first_N[:, None], rises_NxL)
            fields.check_levels(levels, format)
            levels = levels.astype(np.uint16)
        chunks.append(Chunks(indices, values, levels))
    return iter(chunks)
