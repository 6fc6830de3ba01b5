"""Which row a replica reads, and when. Pure functions, so there is no iterator state to save."""

import bisect
import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Sequence

import numpy as np

SHUFFLED_WHOLE = 2**24
"""Up to this many tokens, single rows are dealt out to the replicas. Beyond it, blocks of them."""
BLOCK_TOKENS = 2**20
OPEN_BLOCKS = 64
"""A replica draws its rows from this many of its blocks at a time."""
_TABLE_LIMIT = 2**18


@functools.lru_cache(maxsize=128)
def _table(size: int, seed: int) -> np.ndarray:
    # RandomState, because NumPy promises that its stream never changes.
    return np.random.RandomState(seed).permutation(size).astype(np.int32)


@functools.lru_cache(maxsize=128)
def derived(*numbers: int) -> int:
    return int(np.random.SeedSequence([n % 2**64 for n in numbers]).generate_state(1)[0])


def shuffled(index: int, size: int, *seeds: int) -> int:
    """Entry `index` of a seeded permutation of `range(size)`."""
    seed = derived(*seeds)
    if size <= _TABLE_LIMIT:
        return int(_table(size, seed)[index])
    return _by_feistel(index, size, seed)


def _by_feistel(index: int, size: int, seed: int) -> int:
    """Permutes pairs of digits in the smallest base that suffices, until one is in range."""
    base = math.isqrt(size - 1) + 1
    while True:
        high, low = divmod(index, base)
        for turn in range(4):
            digest = hashlib.blake2b(b"%d %d %d" % (seed, turn, low), digest_size=8).digest()
            high, low = low, (high + int.from_bytes(digest, "little")) % base
        if (index := high * base + low) < size:
            return index


def block_rows(rows: int, length: int, replicas: int) -> int:
    """Long enough that a host fetches little but its own, and short enough to share out evenly."""
    if rows * length <= SHUFFLED_WHOLE:
        return 1
    return max(min(BLOCK_TOKENS // length, rows // (16 * replicas)), 1)


@dataclasses.dataclass(frozen=True)
class Share:
    """A replica's rows. It owns `order[replica::replicas]` of one seeded shuffle of the blocks.

    It reads them in that order first, and reshuffles them for each later epoch.
    """

    rows: int
    block: int
    seed: int
    replica: int
    replicas: int
    shuffle: Callable[..., int] = shuffled

    def __len__(self) -> int:
        blocks, rest = divmod(self.rows, self.block)
        owned = len(range(self.replica, blocks, self.replicas))
        return owned * self.block + rest * (blocks % self.replicas == self.replica)

    def __getitem__(self, index: int) -> int:
        """The number of the row that the replica reads after `index` others."""
        seed, replica, replicas, block = self.seed, self.replica, self.replicas, self.block
        blocks, size = self.rows // block, len(self)
        owned = len(range(replica, blocks, replicas))
        epoch, place = divmod(index, size)
        if block > 1:
            first = place - place % (OPEN_BLOCKS * block)
            mixed = min(OPEN_BLOCKS * block, size - first)
            place = first + shuffled(place - first, mixed, seed, replica, epoch, first + 1)
        place, within = divmod(place, block)
        if place == owned:
            return blocks * block + within
        if epoch:
            place = self.shuffle(place, owned, seed, replica, epoch)
        return self.shuffle(replica + place * replicas, blocks, seed) * block + within


def share(rows: int, length: int, seed: int, replica: int, replicas: int) -> Share:
    return Share(rows, block_rows(rows, length, replicas), seed, replica, replicas)


class Turns:
    """Deals a replica's sequences out to the corpora of a mixture, evenly and not by chance.

    The first corpus takes its share of all turns, the second its share of those left, and so on.
    Each count is then a rounded product, which needs no walk through the earlier turns.

    Args:
      schedule: each set of weights, after the number of turns before it applies.
    """

    def __init__(
        self, schedule: Sequence[tuple[int, Sequence[float]]], seed: int, replica: int
    ) -> None:
        self._firsts = [first for first, _ in schedule]
        self._weights = [[round(w / sum(ws) * 2**40) for w in ws] for _, ws in schedule]
        # So that the replicas do not all turn to a rare corpus in the same step.
        self._phase = derived(seed, replica, 0, 0, 1)
        self._before = [[0] * len(schedule[0][1])]
        for stage, first in enumerate(self._firsts[1:]):
            self._before.append(self._counts(stage, first))

    def _counts(self, stage: int, turn: int) -> list[int]:
        """How many turns before this one each corpus has had."""
        weights, counts = self._weights[stage], []
        start, stop, left = self._phase, self._phase + turn - self._firsts[stage], sum(weights)
        for weight, before in zip(weights, self._before[stage], strict=True):
            to_start, to_stop = (n * weight // max(left, 1) for n in (start, stop))
            counts.append(before + to_stop - to_start)
            start, stop, left = start - to_start, stop - to_stop, left - weight
        return counts

    def counts(self, turn: int) -> list[int]:
        return self._counts(bisect.bisect_right(self._firsts, turn) - 1, turn)

    def __getitem__(self, turn: int) -> tuple[int, int]:
        """Whose turn it is, and how many that corpus has had before."""
        stage = bisect.bisect_right(self._firsts, turn) - 1
        pairs = zip(self._counts(stage, turn), self._counts(stage, turn + 1), strict=True)
        return next((corpus, had) for corpus, (had, has) in enumerate(pairs) if has > had)
