"""Asking running peers to put damaged objects back, and doing so for others.

A request is an object in the folder of the open round, which running peers list anyway.
"""

import contextlib
import re
from collections.abc import Iterable, Sequence

from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import Invalid, Wanted
from sparseloco_jax.swarm.store import evidence
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.depots import Depots
from sparseloco_jax.swarm.store.logs import COPIES

LONGEST_PAUSE = 30.0
"""Seconds between a running peer's listings, at most."""
PATIENCE = 1.5 * LONGEST_PAUSE


def post(charter: Charter, round: int, keys: Sequence[str]) -> str:
    """Leaves a request for the peers that are in `round`, and gives its name."""
    data = Wanted(tuple(keys[: records.MOST_WANTED])).encode()
    # The same object may be damaged twice, and each request is served once.
    name = records.sha256(data + repr(charter.store.clock.now()).encode())
    charter.store.create(key := f"{records.round_folder(round)}/wanted/{name}", data)
    return key


def occupied(charter: Charter, me: str | None) -> list[int]:
    """The rounds in which other peers may be now, newest first."""
    others = {p for p in charter.members.table if charter.members.admits(p)} - {me}
    rounds = [
        n for n, found in evidence.all_rounds(charter.store).items() if found.present & others
    ]
    return [] if rounds and charter.rules(rounds[-1]).finished else rounds[:-3:-1]


def post_to_all(charter: Charter, keys: Sequence[str]) -> bool:
    """Asks whoever may be running, without waiting. False if nobody can be."""
    rounds = occupied(charter, None)
    for round in rounds and [rounds[0] + 1, *rounds]:  # They may be about to move on.
        for start in range(0, len(keys), records.MOST_WANTED):
            post(charter, round, keys[start:])
    return bool(rounds)


class Repairs:
    def __init__(self, charter: Charter, depots: Depots, me: str | None) -> None:
        self._charter, self._store, self._depots, self._me = charter, charter.store, depots, me
        self._served: set[str] = set()

    def serve(self, requests: Iterable[str]) -> list[str]:
        """Puts back what these requests ask for. Gives the objects that this peer lacks."""
        lacking = []
        for request in sorted(set(requests) - self._served):
            self._served.add(request)
            with contextlib.suppress(Invalid):
                wanted = records.parse(self._store.get(request, 2**16) or b"", Wanted)
                lacking += [key for key in wanted.keys if not self._put_back(key)]
        return lacking

    def _put_back(self, key: str) -> bool:
        if data := self._charter.good_bytes(key):
            return self._store.mend(key, data)
        if match := re.fullmatch(r"(rounds/\d+/manifest\.)\d+", key):
            # Whoever asks cannot know which attempt was applied.
            key = next(iter(self._depots.own.holdings.starting_with(match[1])), key)
        if match := re.fullmatch(f"(?:{COPIES})?members/([1-9][0-9]{{0,8}})", key):
            self._charter.version(int(match[1]))
        data = self._charter.good_bytes(key)
        return self._store.mend(key, data) if data else self._depots.mend(key)

    def ask(self, keys: Sequence[str], seconds: float = PATIENCE) -> bool:
        """Says whether one of these objects, or the snapshots, changed within `seconds`.

        The time starts anew whenever the swarm moves on, since a snapshot will then come.
        """
        if self._me is None:
            return False
        store, clock, keys = self._store, self._store.clock, keys[: records.MOST_WANTED]

        def look() -> list[str]:
            indexes = [key for key in store.keys("snapshots") if key.endswith("/index")]
            return indexes + [
                records.sha256(store.get(key, records.LARGEST_PART) or b"") for key in keys
            ]

        before, started, pause = look(), clock.now(), 0.25
        requests: dict[int, str] = {}
        for key in keys:
            self._put_back(key)
        while not (changed := look() != before):
            rounds = occupied(self._charter, self._me)
            if rounds and not requests:
                store.say(f"{keys[0]} is damaged or missing. Asking running peers to put it back.")
            for round in sorted(set(rounds) - requests.keys()):
                requests[round], started = post(self._charter, round, keys), clock.now()
                self._served.add(requests[round])
            if not rounds or clock.now() - started >= seconds:
                break
            self.serve(store.keys(f"{records.round_folder(rounds[0])}/wanted"))
            clock.sleep(pause := min(2 * pause, seconds / 8))
        clock.parallel(store.discard, requests.values())
        return changed
