"""A region's indices and levels as small non-negative numbers, and back, with their checks."""

import numpy as np

from sparseloco_jax.compress.codes.interface import LEVEL_BITS
from sparseloco_jax.compress.payload import Format
from sparseloco_jax.compress.tiling import Region
from sparseloco_jax.wire.reader import WireError


def used_slots(unused_N: np.ndarray, region: Region) -> np.ndarray | None:
    """Which slots hold an entry; None if all do, as they nearly always do."""
    if not unused_N.any():
        return None
    return np.arange(region.keep) < (region.keep - unused_N)[:, None]


def of_used(x_NxK: np.ndarray, used: np.ndarray | None) -> np.ndarray:
    return x_NxK.ravel() if used is None else x_NxK[used]


def in_slots(flat: np.ndarray, used: np.ndarray | None, region: Region) -> np.ndarray:
    """The inverse of `of_used`, with zeros in the unused slots."""
    if used is None:
        return flat.reshape(region.chunks, region.keep)
    x_NxK = np.zeros(used.shape, flat.dtype)
    x_NxK[used] = flat
    return x_NxK


def to_gaps(indices_NxK: np.ndarray, region: Region) -> tuple[np.ndarray, np.ndarray]:
    """Each chunk's number of unused slots, and the entries skipped before each used slot."""
    if indices_NxK.min() < 0 or indices_NxK.max() > region.size:
        raise WireError("An index is out of range.")
    unused = np.count_nonzero(indices_NxK == region.size, axis=1).astype(np.int32)
    used = used_slots(unused, region)
    gaps = indices_NxK.copy()
    gaps[:, 1:] -= indices_NxK[:, :-1]
    gaps[:, 1:] -= 1
    gaps = of_used(gaps, used)
    if gaps.min(initial=0) < 0 or (used is not None and (indices_NxK[used] == region.size).any()):
        raise WireError("A chunk's indices are repeated or out of order.")
    return unused, gaps


def from_gaps(gaps: np.ndarray, used: np.ndarray | None, region: Region) -> np.ndarray:
    """The indices. Gaps cannot repeat one, so only their range needs a check."""
    steps = in_slots(gaps, used, region)
    slots = region.keep if used is None else used.sum(axis=1)
    if (steps.sum(axis=1, dtype=np.int64) + slots).max() > region.size:
        raise WireError("An index is out of range.")
    steps[:, 1:] += 1
    indices = np.cumsum(steps, axis=1, out=steps)
    return indices if used is None else np.where(used, indices, np.int32(region.size))


def check_levels(levels_NxL: np.ndarray, format: Format) -> None:
    if fault := format.coder.fault(levels_NxL):
        raise WireError(fault)
    if levels_NxL.min() < 0 or levels_NxL.max() >= 2**LEVEL_BITS:
        raise WireError(f"A level does not fit in {LEVEL_BITS} bits.")


def to_differences(x: np.ndarray) -> np.ndarray:
    """Differences of neighbours, with 0, -1, 1, -2, … numbered 0, 1, 2, 3, …"""
    difference = x[..., 1:].astype(np.int32) - x[..., :-1].astype(np.int32)
    return (difference << 1) ^ (difference >> 31)


def from_differences(first: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The inverse of `to_differences` along the last axis, which `first` starts."""
    difference = (numbers >> 1) ^ -(numbers & 1)
    return np.cumsum(np.concatenate([first, difference], axis=-1), axis=-1, dtype=np.int64)
