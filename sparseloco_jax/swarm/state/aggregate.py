"""The weighted average of payloads, in integers, so that every machine gets the same bits.

With a strip's exponent E from the manifest, and a payload's weight w and clip factor c:

    q       = v · c · 2**(24 − 16 − E), rounded to the nearest integer, ties to even
    mean    = Σ w·q / Σ w, rounded to the nearest integer, ties away from zero
    average = mean · 2**(E − 24)

The product for q is exact in float64, and the average in float32.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sparseloco_jax.compress.payload import is_compressed
from sparseloco_jax.swarm.protocol.records import Invalid
from sparseloco_jax.swarm.protocol.shared_state import ONE, Measure
from sparseloco_jax.swarm.state import strips

PRECISION = 24
LARGEST_VALUE = 2.0**32
_NORM_PRECISION = 15
_UNIT = 148 + _NORM_PRECISION
"""Sums of squares count in units of 2**(-2·_UNIT), which makes even the smallest an integer."""


def measure(part: Sequence[Any]) -> Measure:
    squares, peaks = 0, []
    for strip in part:
        values = strips.entries(strip)[1].astype(np.float64)
        peaks.append(float(np.abs(values).max(initial=0)))
        if peaks[-1] > LARGEST_VALUE:
            raise Invalid("invalid: a value is above 2**32")
        shift = _NORM_PRECISION - math.frexp(peaks[-1])[1]
        fixed = np.rint(values * 2.0**shift).astype(np.int64)
        squares += int(fixed @ fixed) << 2 * (_UNIT - shift)
    return Measure(squares, tuple(peaks))


def average(
    layout: Sequence[strips.Strip],
    parts: Iterable[tuple[Sequence[Any], int, int]],
    exponents: Sequence[int],
    over: str,
) -> list[np.ndarray]:
    """The dense strips of one part. `parts` gives each payload's strips, weight and clip."""
    totals = [np.zeros(math.prod(strip.shape), np.int64) for strip in layout]
    senders = [
        np.zeros(len(total), np.int32) if over == "senders" and _is_sparse(strip) else None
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


def _is_sparse(strip: strips.Strip) -> bool:
    """Every peer counts as a sender of a dense payload."""
    return is_compressed(strip.like) and strip.like.format.indices != "dense"
