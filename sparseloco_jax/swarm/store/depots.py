"""The shared state as the first host sees it. That host decides, and every host does its share."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol.records import Header, Snapshot
from sparseloco_jax.swarm.protocol.rules import Rules
from sparseloco_jax.swarm.protocol.shared_state import Measure, Share
from sparseloco_jax.swarm.store.crew import Crew
from sparseloco_jax.swarm.store.depot import Depot, Fault, Source, Upload


def _header(share: Share) -> Header:
    assert isinstance(share.read, Source)
    return share.read.header


class Depots:
    def __init__(self, own: Depot, crew: Crew | None = None) -> None:
        self.own, self._call = own, (crew or Crew()).call
        self.torn = False
        """Whether a change that was made in place has failed halfway."""
        self.loss: Callable[[], float] | None = None
        """The held-out loss of the weights that the state is trying out."""
        self._numbers, self._forgotten = itertools.count(), list[int]()

    def enter(self, rules: Rules) -> None:
        self._call(self.own.enter, rules)

    def upload(self, header: Header, parts: Sequence[bytes]) -> None:
        """The header goes last, so a payload that can be seen is complete."""
        self.own.own = parts
        if all(self._call(self.own.upload, header)):
            self.own.put(header.offer.round, header.offer.key, header.encode() + b"\n" + parts[0])

    def mend(self, key: str) -> bool:
        """Puts an object back into the store, if a host still has it."""
        return any(self._call(self.own.mend, key))

    def check(self, headers: list[Header]) -> list[list[Measure | Fault]]:
        """Every part of each payload. A fault on any host counts."""
        found: list[dict[int, Any]] = [{} for _ in headers]
        answers = self._call(self.own.check, headers) if headers else []
        for number, part, measure, fault in itertools.chain(*answers):
            found[number][part] = fault or found[number].get(part, measure)
        return [[parts[n] for n in range(len(parts))] for parts in found]

    def _merged(self, answers: list[list[str]]) -> list[str]:
        by_part = [set(hashes) - {""} for hashes in zip(*answers, strict=True)]
        if any(len(hashes) != 1 for hashes in by_part):
            raise UserError("This peer's hosts differ on a part of the anchor. Check the hardware.")
        return [hashes.pop() for hashes in by_part]

    def hashes(self) -> list[str]:
        return self._merged(self._call(self.own.hashes))

    def apply(self, shares: Sequence[Share], exponents: Sequence[int]) -> list[str]:
        """Gives the new `hashes`."""
        self.torn = self.own.shared.in_place
        named = [(_header(share), share.weight, share.clip) for share in shares]
        answers = self._call(self.own.apply, named, list(exponents))
        self.torn = False
        return self._merged(answers)

    def gains(self, shares: Sequence[Share]) -> list[float]:
        """How much each payload, on its own, lowers the held-out loss."""

        def loss_after(share: Share | None) -> float:
            assert self.loss
            self._call(self.own.try_out, share and _header(share), share.clip if share else 0)
            return self.loss()

        before = loss_after(None)
        return [before - loss_after(share) for share in shares]

    def load(self, snapshot: Snapshot) -> None:
        self.torn = self.own.shared.in_place
        self._call(self.own.load, snapshot)
        self.torn = False

    def freeze(self) -> Upload:
        """The state as it is now, to be uploaded at most once, whatever later rounds do."""
        number, forgotten = next(self._numbers), self._forgotten[:]
        del self._forgotten[: len(forgotten)]
        self._call(self.own.freeze, number, forgotten)
        publish = functools.partial(self._publish, number)
        weakref.finalize(publish, self._forgotten.append, number)
        return publish

    def _publish(self, number: int, round: int, hashes: list[str]) -> bool:
        return all(self._call(self.own.publish, number, round, hashes))
