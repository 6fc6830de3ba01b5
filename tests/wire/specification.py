"""A decoder written from docs/wire.md, in plain Python, for one explicit "lloyd" leaf."""

import bisect
import itertools
import struct
import zlib


def bucket_widths(resolution):
    start = 0
    while start < 4096:
        width = 2 ** max(start.bit_length() - 1 - resolution, 0)
        yield width
        start += width
    yield 1


def cumulative(resolution, weights):
    widths = list(bucket_widths(resolution))[: len(weights)]
    masses = [(8 + w % 8) * 2 ** (w // 8) if w else 0 for w in weights]
    spare = 2**24 - sum(widths)
    shares = []
    for mass, width in zip(masses, widths, strict=True):
        shares += [mass * spare // sum(masses) // width] * width
    shares[shares.index(max(shares))] += spare - sum(shares)
    return [0, *itertools.accumulate(share + 1 for share in shares)]


class Coder:
    def __init__(self, data):
        self.words, self.state = list(struct.unpack(f"<{len(data) // 4}I", data)), 0
        self.refill()
        self.refill()

    def refill(self):
        if self.state < 2**32 and self.words:
            self.state = self.state * 2**32 + self.words.pop()

    def symbol(self, starts):
        rest, point = divmod(self.state, 2**24)
        symbol = bisect.bisect_right(starts, point) - 1
        self.state = rest * (starts[symbol + 1] - starts[symbol]) + point - starts[symbol]
        self.refill()
        return symbol

    def stream(self, starts, count):
        if starts is None:
            return [0] * count
        halves = range(0, 2**24 + 1, 256)
        symbols = [self.symbol(starts) for _ in range(count)]
        return [
            s if s < 4096 else self.symbol(halves) + 2**16 * self.symbol(halves) for s in symbols
        ]


def decode(data, description, chunks, keep, levels):
    """For each chunk: its indices, codes and levels."""
    assert data[:8] == b"SLW\x01" + struct.pack("<I", zlib.crc32(description.encode()))
    assert data[-4:] == struct.pack("<I", zlib.crc32(data[:-4]))
    rest, tables = data[8:-4], []
    for _ in range(5):
        resolution, buckets = rest[:2]
        tables.append(cumulative(resolution, rest[2 : 2 + buckets]) if buckets else None)
        rest = rest[2 + buckets :]
    coder = Coder(rest)
    used = [keep - unused for unused in coder.stream(tables[0], chunks)]
    counts = sum(used), sum(used), chunks, chunks * (levels - 1)
    gaps, codes, firsts, rises = map(iter, list(map(coder.stream, tables[1:], counts)))
    assert (coder.state, coder.words) == (0, [])

    def signed(number):
        return -(number + 1) // 2 if number % 2 else number // 2

    first = 0x780
    for count in used:
        first += signed(next(firsts))
        indices = itertools.accumulate(next(gaps) + 1 for _ in range(count))
        yield (
            [index - 1 for index in indices],
            [next(codes) for _ in range(count)],
            list(itertools.accumulate([first, *(signed(next(rises)) for _ in range(levels - 1))])),
        )
