"""The algorithm again, in plain NumPy loops, sharing no code with the package."""

import math

import numpy as np

TINY = np.finfo(np.float32).tiny


def tiles(x, chunk_size):
    """Writable views of every tile of `x`."""
    rows = max(n for n in range(1, math.isqrt(chunk_size) + 1) if chunk_size % n == 0)
    cols = chunk_size // rows
    if x.size:
        matrix = x.reshape(-1, x.shape[-1] if x.ndim else 1)
        for i in range(0, matrix.shape[0], rows):
            for j in range(0, matrix.shape[1], cols):
                yield matrix[i : i + rows, j : j + cols]


def top_k(x, k=128, chunk_size=4096):
    out = np.array(x, np.float32)
    for tile in tiles(out, chunk_size):
        keep = max(1, round(k * tile.size / chunk_size))
        flat = tile.flatten()
        flat[np.abs(flat) < TINY] = 0
        flat[np.argsort(-np.abs(flat), kind="stable")[keep:]] = 0
        tile[...] = flat.reshape(tile.shape)
    return out


def published(sparse, bits=2):
    out = np.zeros_like(sparse)
    values = sparse[sparse != 0].astype(np.float64)
    if values.size:
        std = values.std(ddof=1) if values.size > 1 else 0
        width = 6 * std / 2**bits or 1
        codes = np.clip(np.round((values - values.mean()) / width + 2**bits / 2), 0, 2**bits - 1)
        out[sparse != 0] = [values[codes == code].mean() for code in codes]
    return out


def on_grid(level):
    """The nearest number with five significant bits."""
    mantissa, exponent = np.frexp(level)
    return np.ldexp(np.floor(mantissa * 32 + 0.5) / 32, exponent)


def lloyd(sparse, bits=2, chunk_size=4096):
    """Sign and fitted magnitude, for 1 to 3 bits, in float64."""
    out = np.array(sparse)
    for tile in tiles(out, chunk_size):
        kept = tile != 0
        size = np.abs(tile[kept]).astype(np.float64)
        if not size.size:
            continue

        def nearest(levels, size=size):
            return np.searchsorted((levels[1:] + levels[:-1]) / 2, size)

        def mean(members, otherwise, size=size):
            return size[members].mean() if members.any() else otherwise

        levels = np.array([size.mean()])
        for _ in range(bits - 1):
            bins = nearest(levels)
            halves = [(i, c, side) for i, c in enumerate(levels) for side in (size <= c, size > c)]
            levels = np.array([mean((bins == i) & side, c) for i, c, side in halves])
        for _ in range(6):
            bins = nearest(levels)
            levels = np.array([mean(bins == i, c) for i, c in enumerate(levels)])
        tile[kept] = np.sign(tile[kept]) * on_grid(levels)[nearest(levels)]
    return out


def average(sent, over="senders"):
    sent = np.stack(sent)
    return sent.sum(0) / (np.maximum((sent != 0).sum(0), 1) if over == "senders" else len(sent))


def outer_rounds(deltas, compress, decay=0.95, over="senders", rate=1.0):
    """The weights after each round, from zero, given deltas of shape (round, replica, ...)."""
    weights, errors, history = np.zeros_like(deltas[0, 0]), np.zeros_like(deltas[0]), []
    for delta in deltas:
        errors = np.float32(decay) * errors + delta
        sent = [compress(error) for error in errors]
        errors = errors - np.stack(sent)
        weights = weights - rate * average(sent, over)
        history.append(weights)
    return np.stack(history)
