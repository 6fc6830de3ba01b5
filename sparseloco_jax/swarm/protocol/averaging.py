"""A round's average: its norm, its thinned form, and the signatures that peers take that on.

A peer that fetches only a thinned average cannot recompute it. So a sealer that is not the founder
first leaves its manifest as a proposal, and each other sealer that reaches the same bits signs
that too. Whoever sees enough signatures seals the round with them.
"""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from sparseloco_jax.swarm.protocol import actions as do
from sparseloco_jax.swarm.protocol import judging, records, weighing
from sparseloco_jax.swarm.protocol.actions import Steps, Sum, Thinned
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.log import Log
from sparseloco_jax.swarm.protocol.records import Invalid, Manifest, Signed, Unreadable
from sparseloco_jax.swarm.protocol.verdicts import Fault, Measure, norm_of


def thinned_of(manifest: Manifest) -> Thinned:
    return Thinned(manifest.round, manifest.attempt, manifest.average)


class Proposal(NamedTuple):
    manifest: Manifest
    signatures: dict[str, str]


class Averages:
    """Of one round. Each pass over the model is made once, however many manifests ask for it."""

    def __init__(self, log: Log, round: int) -> None:
        self._log, self._round = log, round
        self._results: dict[object, Any] = {}
        self._published: dict[Thinned, Sum] = {}
        self._proposals: dict[str, Proposal] = {}
        self._read: set[str] = set()

    def _once(self, action: do.Thin | do.Squares) -> Steps[Any]:
        (counted, *rest), *more = action
        name = (*((header.offer.key, *share) for header, *share in counted), *rest, *more)
        if name not in self._results:
            self._results[name] = yield action
        return self._results[name]

    def norm(self, sum: Sum) -> Steps[float | None]:
        if not self._log.rules(self._round).stride:
            return None
        return norm_of((yield from self._once(do.Squares(sum))))

    def published(self, manifest: Manifest) -> Steps[Sum]:
        """The thinned average that a manifest names, if it is whole and valid."""
        if (thinned := thinned_of(manifest)) not in self._published:
            parts = yield do.CheckThinned(thinned)
            faults = [part for part in parts if isinstance(part, Fault)]
            if final := [fault for fault in faults if not fault.unreadable]:
                raise Invalid(f"names an average that is {final[0].reason}")
            if faults:
                keys = (key for fault in faults for key in fault.unreadable)
                raise Unreadable(f"names an average that is {faults[0].reason}", keys)
            exponents = tuple(map(weighing.exponent, Measure.joined(parts).peaks))
            self._published[thinned] = Sum([], exponents, thinned)
        return self._published[thinned]

    def completed(self, draft: Manifest, sum: Sum) -> Steps[Manifest]:
        """With the average and the rate that follow from its payloads. Thinning comes first."""
        rules, members = self._log.rules(self._round), self._log.versions[draft.members]
        if rules.keep:
            average = yield from self._once(do.Thin(sum, draft.attempt))
            draft = replace(draft, average=average, handovers=len(self._log.founders) - 1)
            sum = yield from self.published(draft)
        draft = replace(draft, norm=(yield from self.norm(sum)))
        return replace(draft, rate=weighing.rate(rules, members, draft))

    def proposals(self, keys: Iterable[str], attempt: int) -> Steps[list[Proposal]]:
        """Those that could still decide the round, given the names of their objects."""
        for key in sorted(set(keys) - self._read):
            with contextlib.suppress(Invalid):
                data = (yield do.Get(key)) or b""
                own = self._log.open(data, Manifest)[0].attempt
                self._note((yield from judging.proposed(self._log, data, self._round, own)), data)
                self._read.add(key)
        now = attempt, self._log.members.version, len(self._log.founders) - 1
        found = ((p, p.manifest) for p in self._proposals.values())
        return [p for p, m in found if (m.attempt, m.members, m.handovers) == now]

    def _note(self, manifest: Manifest, data: bytes) -> None:
        signed = records.parse(data, Signed)
        proposal = self._proposals.setdefault(manifest.hash, Proposal(manifest, {}))
        proposal.signatures[signed.signer] = signed.signature

    def propose(self, manifest: Manifest, key: Key) -> Steps[None]:
        name = f"{records.round_folder(self._round)}/proposals/{key.public}-{manifest.hash}"
        yield do.Create(name, data := records.sign(manifest, key))
        self._note(manifest, data)
        self._read.add(name)
