"""The weighted average of payloads, in integers, so that every machine gets the same bits.

With a strip's exponent E from the manifest, and a payload's weight w and clip factor c:

    q       = v · c · 2**(24 − 16 − E), rounded to the nearest integer, ties to even
    mean    = Σ w·q / Σ w, rounded to the nearest integer, ties away from zero
    average = mean · 2**(E − 24)

The product for q is exact in float64, and the average in float32.
"""

import math
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sparseloco_jax.compress.payload import is_compressed
from sparseloco_jax.swarm.protocol.records import Invalid
from sparseloco_jax.swarm.protocol.shared_state import ENTRY, ONE, Measure, sampled
from sparseloco_jax.swarm.state import strips

PRECISION = 24
LARGEST_VALUE = 2.0**32
_NORM_PRECISION = 15
UNIT = 148 + _NORM_PRECISION
"""Sums of squares count in units of 2**(-2·UNIT), which makes even the smallest an integer."""
SALT = secrets.randbits(63)
"""So that no peer knows which of its indices this process will sample."""


def measure(part: Sequence[Any], number: int = 0) -> Measure:
    """`number` is the part's, which tells its indices from those of other parts."""
    return Measure.joined([_measure(s, number << 48 | n << 32) for n, s in enumerate(part)])


def _measure(strip: Any, first_index: int) -> Measure:
    places, values = strips.entries(strip)
    values = values.astype(np.float64)
    peak = float(np.abs(values).max(initial=0))
    if peak > LARGEST_VALUE:
        raise Invalid("invalid: a value is above 2**32")
    shift = _NORM_PRECISION - math.frexp(peak)[1]
    squares = np.square(np.rint(values * 2.0**shift).astype(np.int64))
    total, coarse = int(squares.sum()), squares >> _NORM_PRECISION
    # A dense strip has every index, so those of its large values stand for it.
    chosen = np.flatnonzero(squares > (0 if _is_sparse(strip) else 4 * total // len(squares)))
    indices = chosen if isinstance(places, slice) else places[chosen]
    return Measure(
        total << 2 * (UNIT - shift),
        (peak,),
        int(coarse @ coarse) << 4 * (UNIT - shift) + 2 * _NORM_PRECISION,
        sketch(indices, values[chosen], first_index),
    )


def sketch(indices: np.ndarray, values: np.ndarray, first: int, salt: int = SALT) -> bytes:
    hashes = (indices.astype(np.uint64) + np.uint64(first)) ^ np.uint64(salt)
    for _ in range(2):
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    entries = np.empty(len(hashes), ENTRY)
    entries["hash"], entries["value"] = hashes, values
    return sampled(entries)


def average(
    layout: Sequence[strips.Strip],
    parts: Iterable[tuple[Sequence[Any], int, int]],
    exponents: Sequence[int],
    over: str,
) -> list[np.ndarray]:
    """The dense strips of one part. `parts` gives each payload's strips, weight and clip."""
    totals = [np.zeros(math.prod(strip.shape), np.int64) for strip in layout]
    senders = [
        np.zeros(len(total), np.int32) if over == "senders" and _is_sparse(strip.like) else None
        for strip, total in zip(layout, totals, strict=True)
    ]
    everyone = 0
    for part, weight, clip in parts:
        everyone += weight
        for strip, total, weights, exponent in zip(part, totals, senders, exponents, strict=True):
            places, values = strips.entries(strip)
            scale = clip / ONE * 2.0 ** (PRECISION - exponent)
            total[places] += np.rint(values.astype(np.float64) * scale).astype(np.int64) * weight
            if weights is not None:
                weights[places] += (values != 0) * np.int32(weight)

    def divide(total: np.ndarray, weights: np.ndarray | None, exponent: int) -> np.ndarray:
        places = np.flatnonzero(total != 0)
        sums, divisor = total[places], everyone if weights is None else weights[places]
        mean = np.sign(sums) * ((2 * np.abs(sums) + divisor) // (2 * divisor))
        dense = np.zeros(len(total), np.float32)
        dense[places] = mean * 2.0 ** (exponent - PRECISION)
        return dense

    dense = map(divide, totals, senders, exponents)
    return [flat.reshape(strip.shape) for strip, flat in zip(layout, dense, strict=True)]


def _is_sparse(payload: Any) -> bool:
    """Every peer counts as a sender of a dense payload."""
    return is_compressed(payload) and payload.format.indices != "dense"
