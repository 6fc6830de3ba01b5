"""What keeps a joiner's snapshot and payloads from being pruned, and whether it can catch up."""

import contextlib
import re
from collections.abc import Callable, Iterator

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.store.retries import Store

LEASE = 8
"""Snapshots for which a lease holds. Counted so, since there is no shared clock."""
_WINDOW = 4
"""Rounds over which a peer that is behind compares its pace with the swarm's."""


def parse(key: str) -> tuple[int, str, int] | None:
    """The round from which all is kept, the peer, and the newest snapshot at the last renewal."""
    match = re.fullmatch(r"leases/([0-9]{1,9})-([0-9a-f]{64})(?:-([0-9]{1,9}))?", key)
    return match and (int(match[1]), match[2], int(match[3] or match[1]))  # type: ignore[return-value]


class Chase:
    """A peer that replays rounds which the swarm has decided already."""

    def __init__(self, store: Store, me: str | None) -> None:
        self._store, self._me = store, me
        self._round = self._frontier = 0
        self._hopeless = False
        self.reset()

    def reset(self) -> None:
        """The peer has reached the open round, or starts from a snapshot."""
        self._sizes: list[int] = []
        self._mark: tuple[float, int] | None = None

    @contextlib.contextmanager
    def lease(self, round: int, newest: Callable[[], int]) -> Iterator[None]:
        """Renewed for as long as the peer lives and gains ground. `newest` gives a snapshot's."""
        store, began, self._round, self._hopeless = (
            self._store,
            self._store.clock.now(),
            round,
            False,
        )
        keys, seen = [f"leases/{round}-{self._me}"], [round]
        self.reset()

        def renew() -> float:
            with contextlib.suppress(UserError):  # The download meets the same, and says so.
                if (now := newest()) > seen[-1] and not self._hopeless:
                    seen.append(now)
                    keys.append(f"leases/{self._round}-{self._me}-{now}")
                    store.create(keys[-1], b"")
                    store.discard(keys.pop(0))
            return min((store.clock.now() - began) / len(seen) / 2, 60)

        if not self._me:
            yield
            return
        store.create(keys[0], b"")
        try:
            with store.clock.meanwhile(renew):
                yield
        except Exception:
            if not store.clock.stopped():
                store.clock.parallel(store.discard, keys)
            raise
        store.clock.parallel(store.discard, keys)

    def applied(self, round: int, size: int) -> None:
        """Is told of each round, with the bytes of its payloads."""
        self._round = round + 1
        self._sizes.append(size)
        if not self._me or len(self._sizes) < (_WINDOW if self._mark else 2):
            return
        self._frontier = max(self._frontier, self._round)
        while self._store.keys(records.round_folder(self._frontier + 1)):
            self._frontier += 1
        mark, self._mark = self._mark, (self._store.clock.now(), self._frontier)
        sizes, self._sizes = self._sizes, []
        if mark is None:
            return
        seconds, decided = self._mark[0] - mark[0], self._frontier - mark[1]
        self._hopeless = decided >= len(sizes) and self._frontier > self._round + 1
        if self._hopeless:
            reached = 8e-6 * sum(sizes) / seconds
            self._store.say(
                f"This peer is {self._frontier - self._round} rounds behind, and cannot catch up: "
                f"it downloads and applies payloads at {reached:.3g} Mbit/s, and needs more than "
                f"{reached * decided / len(sizes):.3g}. Use a faster link or machine."
            )
