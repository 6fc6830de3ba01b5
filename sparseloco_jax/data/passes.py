"""Passes over a corpus, each of which the replicas finish together, however their number changes.

A replica reads a lane: some stretches of shuffled rows. Every pass has each row in one lane.
"""

import bisect
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from sparseloco_jax.data.rows import Row
from sparseloco_jax.errors import UserError


class Shuffled(Protocol):
    """Rows in the order in which they are read. To ask their number may fetch them."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Row: ...

    def expect(self) -> None:
        """Is told that its rows will soon be needed."""


class Stretch(NamedTuple):
    rows: Shuffled
    start: int = 0
    stop: int | None = None

    def size(self) -> int:
        return (len(self.rows) if self.stop is None else self.stop) - self.start


class Lane:
    """Stretches in a row. It asks the size of only those that it has reached."""

    def __init__(self, stretches: Iterable[Stretch]) -> None:
        self.stretches, self._ends, self._lock = list(stretches), [0], threading.Lock()

    def has(self, index: float) -> bool:
        with self._lock:
            while index >= self._ends[-1] and len(self._ends) <= len(self.stretches):
                self._ends.append(self._ends[-1] + self.stretches[len(self._ends) - 1].size())
            return index < self._ends[-1]

    def __len__(self) -> int:
        self.has(float("inf"))
        return self._ends[-1]

    def _find(self, index: int) -> tuple[int, int]:
        """The stretch that has this row, and the row's place in its `rows`."""
        number = bisect.bisect_right(self._ends, index) - 1
        return number, self.stretches[number].start + index - self._ends[number]

    def __getitem__(self, index: int) -> Row:
        self.has(index)
        number, place = self._find(index)
        if number + 1 < len(self.stretches) and 2 * index >= sum(self._ends[number : number + 2]):
            self.stretches[number + 1].rows.expect()
        return self.stretches[number].rows[place]

    def cut(self, index: int) -> tuple[list[Stretch], list[Stretch]]:
        """The first `index` rows, and the others."""
        if not self.has(index):
            return self.stretches, []
        number, place = self._find(index)
        before, (both, *after) = self.stretches[:number], self.stretches[number:]
        return [*before, both._replace(stop=place)], [both._replace(start=place), *after]


def evened(lanes: Sequence[Lane]) -> list[Lane]:
    """Lanes within one row of each other. The short ones go on with the ends of the long ones."""
    total = sum(map(len, lanes))
    sizes = [len(range(number, total, len(lanes))) for number in range(len(lanes))]
    kept, ends = zip(*map(Lane.cut, lanes, sizes), strict=True)
    spare, even = Lane(itertools.chain(*ends)), []
    for own, lane, size in zip(kept, lanes, sizes, strict=True):
        taken, rest = spare.cut(max(size - len(lane), 0))
        even.append(Lane([*own, *taken]))
        spare = Lane(rest)
    return even


class _Pass:
    """Lanes, which are evened only for a replica that has read `early` rows of its own."""

    def __init__(self, lanes: list[Lane], early: float) -> None:
        self._lanes, self._early = lanes, early if len(lanes) > 1 else float("inf")

    @functools.cached_property
    def _even(self) -> list[Lane]:
        return evened(self._lanes)

    def lane(self, replica: int, index: int) -> Lane:
        own = self._lanes[replica]
        return own if index < self._early and own.has(index) else self._even[replica]

    def unread(self, counts: Sequence[int]) -> list[Stretch]:
        pairs = list(zip(self._lanes, counts, strict=True))
        early = all(count < self._early and lane.has(count) for lane, count in pairs)
        cuts = map(Lane.cut, self._lanes if early else self._even, counts)
        return [stretch for _, rest in cuts for stretch in rest]


class Dealer(NamedTuple):
    """What there is to know of a corpus's rows before any is read."""

    lanes: Callable[[int, int], list[Lane]]
    """Those of an epoch, for a number of replicas."""
    at_least: int = 0
    """Where the rows are costly to count, a number that they are taken to exceed."""


class Passes:
    """The endless rows of `replicas` replicas.

    Args:
      earlier: for each earlier number of replicas, how many rows each of them read.
    """

    def __init__(
        self, dealer: Dealer, replicas: int, earlier: Sequence[Sequence[int]] = ()
    ) -> None:
        self._dealer, self._replicas = dealer, replicas
        self._whole = functools.lru_cache(4)(self._deal)
        self._epoch, self._read = 0, sum(map(sum, earlier))
        if earlier:
            *before, counts = earlier
            self._epoch, unread = Passes(dealer, len(counts), before)._unread(counts)
            self._first = self._pass([Lane(unread[r::replicas]) for r in range(replicas)])
        else:
            self._first = self._whole(0)

    def _pass(self, lanes: list[Lane]) -> _Pass:
        return _Pass(lanes, (self._dealer.at_least - self._read) // self._replicas)

    def _deal(self, epoch: int) -> _Pass:
        lanes = self._dealer.lanes(epoch, self._replicas)
        return _Pass(lanes, 0) if epoch else self._pass(lanes)

    def _locate(self, replica: int, index: int) -> tuple[int, int]:
        """How many passes the replica has finished after `index` rows, and the rows since."""
        if (first := self._first.lane(replica, index)).has(index):
            return 0, index
        if not (size := len(self._whole(self._epoch + 1).lane(replica, 0))):
            raise UserError(
                f"The data is too short to give each of {self._replicas} replicas a sequence. "
                "Give more text, or lower data.sequence_length or the number of replicas."
            )
        finished, place = divmod(index - len(first), size)
        return finished + 1, place

    def _after(self, finished: int) -> _Pass:
        return self._whole(self._epoch + finished) if finished else self._first

    def row(self, replica: int, index: int) -> Row:
        finished, place = self._locate(replica, index)
        return self._after(finished).lane(replica, place)[place]

    def _unread(self, counts: Sequence[int]) -> tuple[int, list[Stretch]]:
        """The earliest epoch that is not finished, and what is left of it."""
        places = [self._locate(replica, count) for replica, count in enumerate(counts)]
        least = min(finished for finished, _ in places)
        read = [place if finished == least else 2**62 for finished, place in places]
        return self._epoch + least, self._after(least).unread(read)
