"""Sets of positions, as sorted pairs of a start and a stop that neither overlap nor touch."""

from collections.abc import Iterable

Spans = tuple[tuple[int, int], ...]
END = 2**62
EVERYTHING: Spans = ((0, END),)


def union(*several: Iterable[tuple[int, int]]) -> Spans:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted((a, b) for spans in several for a, b in spans if a < b):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return tuple(merged)


def _outside(spans: Spans) -> Spans:
    edges = [0, *(edge for span in spans for edge in span), END]
    return union(zip(edges[::2], edges[1::2], strict=True))


def minus(spans: Spans, others: Spans) -> Spans:
    return _outside(union(_outside(spans), others))


def within(spans: Spans, start: int, stop: int) -> Spans:
    """The part between these positions, counted from `start`."""
    return tuple(
        (max(a, start) - start, min(b, stop) - start) for a, b in spans if a < stop and b > start
    )


def moved(spans: Spans, by: int) -> Spans:
    return tuple((start + by, stop + by) for start, stop in spans)


def size(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)
