"""Asking running peers to put damaged objects back, and doing so for others.

A request is an object in the folder of the open round, which running peers list anyway.
"""

import contextlib
from collections.abc import Iterable, Sequence

from sparseloco_jax.swarm.protocol import evidence, records
from sparseloco_jax.swarm.protocol.actions import (
    Create,
    Discard,
    Each,
    Get,
    Keys,
    Mend,
    Now,
    PutBack,
    Say,
    Sleep,
    Steps,
)
from sparseloco_jax.swarm.protocol.log import Log
from sparseloco_jax.swarm.protocol.records import Invalid, Wanted

LONGEST_PAUSE = 30.0
"""Seconds between a running peer's listings, at most."""
PATIENCE = 1.5 * LONGEST_PAUSE


def post(round: int, keys: Sequence[str]) -> Steps[str]:
    """Leaves a request for the peers that are in `round`, and gives its name."""
    data = Wanted(tuple(keys[: records.MOST_WANTED])).data
    # The same object may be damaged twice, and each request is served once.
    name = records.sha256(data + repr((yield Now())).encode())
    yield Create(key := f"{records.round_folder(round)}/wanted/{name}", data)
    return key


def _occupied(log: Log, me: str | None) -> Steps[list[int]]:
    """The rounds in which other peers may be now, newest first."""
    others = set(filter(log.members.admits, log.members.table)) - {me}
    listings = yield from evidence.all_rounds()
    rounds = [round for round, found in listings.items() if found.present & others]
    return [] if rounds and log.rules(rounds[-1]).finished else rounds[:-3:-1]


def post_to_all(log: Log, keys: Sequence[str]) -> Steps[bool]:
    """Asks whoever may be running, without waiting. False if nobody can be."""
    rounds = yield from _occupied(log, None)
    for round in rounds and [rounds[0] + 1, *rounds]:  # They may be about to move on.
        for start in range(0, len(keys), records.MOST_WANTED):
            yield from post(round, keys[start:])
    return bool(rounds)


def _fingerprint(keys: Sequence[str]) -> Steps[list[str]]:
    found = [key for key in (yield Keys("snapshots")) if key.endswith("/index")]
    for key in keys:
        found.append(records.sha256((yield Get(key, records.LARGEST_PART)) or b""))
    return found


class Repairs:
    def __init__(self, log: Log, me: str | None) -> None:
        self._log, self._me = log, me
        self._served: set[str] = set()

    def serve(self, requests: Iterable[str]) -> Steps[list[str]]:
        """Puts back what these requests ask for. Gives the objects that this peer lacks."""
        lacking = []
        for request in sorted(set(requests) - self._served):
            self._served.add(request)
            with contextlib.suppress(Invalid):
                for key in records.parse((yield Get(request, 2**16)) or b"", Wanted).keys:
                    lacking += [] if (yield self._put_back(key)) else [key]
        return lacking

    def _put_back(self, key: str) -> Mend | PutBack:
        return Mend(key, data) if (data := self._log.good_bytes(key)) else PutBack(key)

    def ask(self, keys: Sequence[str], seconds: float = PATIENCE) -> Steps[bool]:
        """Says whether one of these objects, or the snapshots, changed within `seconds`.

        The time starts anew whenever the swarm moves on, since a snapshot will then come.
        """
        keys, requests, pause = keys[: records.MOST_WANTED], dict[int, str](), 0.25
        before, started = (yield from _fingerprint(keys)), (yield Now())
        for key in keys:
            yield self._put_back(key)
        while not (changed := (yield from _fingerprint(keys)) != before):
            rounds = yield from _occupied(self._log, self._me)
            if rounds and not requests:
                yield Say(f"{keys[0]} is damaged or missing. Asking running peers to put it back.")
            for round in sorted(set(rounds) - requests.keys()):
                requests[round], started = (yield from post(round, keys)), (yield Now())
                self._served.add(requests[round])
            if not rounds or (yield Now()) - started >= seconds:
                break
            yield from self.serve((yield Keys(f"{records.round_folder(rounds[0])}/wanted")))
            yield Sleep(pause := min(2 * pause, seconds / 8))
        yield Each(list(map(Discard, requests.values())))
        return changed
