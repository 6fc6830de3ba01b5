"""Peers that write only to a bucket of their own, and the sealers that copy from there.

An outbox has a few objects with fixed names, which its peer writes over:

    present, report, lease   what other peers write into the store
    offer                    its payload's header; and once the parts are there, a second line
    parts/N                  written only when a sealer has listed the payload's ticket

A sealer puts each into the store under its usual name, if it is signed for the sealer's own
agreement. So a `Round` sees only the store, and nothing that an outbox does later matters.
With `keep`, a sole sealer stores only a payload's header, as nobody else will read the parts.
"""

import contextlib
import dataclasses
import re
from collections.abc import Collection

from sparseloco_jax.swarm.protocol import actions as do
from sparseloco_jax.swarm.protocol import judging, records, tickets
from sparseloco_jax.swarm.protocol.actions import Outbox, Steps
from sparseloco_jax.swarm.protocol.log import Log
from sparseloco_jax.swarm.protocol.records import Agreement, Invalid, Listing, Presence, Report
from sparseloco_jax.swarm.protocol.rules import NEVER

PRESENT, REPORT, LEASE, OFFER = "present", "report", "lease", "offer"
SENT = b"\nsent"
_SHORTEST_WAIT, _LONGEST_PAUSE = 10.0, 60.0
_OLDEST_LEASE = 32
"""Snapshots. A stranger could otherwise keep all from being pruned."""


def folder(run: str, peer: str) -> str:
    """So one bucket serves several runs and keys, and naming another's outbox gains nothing."""
    return f"{run[:8]}-{peer}"


def part(number: int) -> str:
    return f"parts/{number}"


@dataclasses.dataclass
class _Visit:
    """What a sealer has of one outbox in one round."""

    peer: str
    source: Outbox
    at: Agreement
    present: bool = False
    asked: bool = False
    ticket: str = ""
    tries: int = 0
    """Of what costs the sealer more than a request: a ticket, or a download."""
    due: float = 0.0
    fault: str = ""


class Collector:
    """A sealer's errands. Each outbox has at most one, in the background, so none is waited for."""

    def __init__(self, log: Log) -> None:
        self._log, self._at, self._began = log, "", 0.0
        self._visits: dict[str, _Visit] = {}
        self._busy: set[str] = set()
        self._tickets = tickets.Tickets()
        self._failure: Exception | None = None
        self._reported: dict[str, int] = {}
        self._leases: dict[str, str] = {}
        self._hinted: tuple[list[str], float] = [], 0.0
        self.fetched: set[str] = set()
        """The names of this round's payloads that this process has had from their outboxes."""

    def _is_only_reader(self, round: int) -> bool:
        """Several sealers must check the same bytes, or an outbox could keep them apart."""
        return bool(self._log.rules(round).keep) and len(self._log.members.sealers) == 1

    def at_hand(self, listing: Listing, round: int) -> Listing:
        """Without the payloads whose parts may have been lost with an earlier process."""
        if not self._is_only_reader(round):
            return listing
        table, payloads = self._log.members.table, {}
        for peer, keys in listing.payloads.items():
            writes = peer not in table or not table[peer].outbox
            if keys := [key for key in keys if writes or key in self.fetched]:
                payloads[peer] = keys
        return listing._replace(payloads=payloads)

    @property
    def faults(self) -> dict[str, str]:
        return {peer: f"outbox: {v.fault}" for peer, v in self._visits.items() if v.fault}

    def look(
        self, at: Agreement, listing: Listing, called: Collection[str], parts: int, grace: float
    ) -> Steps[None]:
        """Asks every outbox for its presence, and those of the `called` for their payloads."""
        if self._failure:
            raise self._failure
        now, table = (yield do.Now()), self._log.members.table
        if at.hash != self._at:
            self._at, self._began, self._visits, self.fetched = at.hash, now, {}, set()
        outboxes = {peer: m.outbox for peer, m in table.items() if m.outbox and not m.revoked}
        private = self._log.history.period(NEVER).settings.private_outboxes
        for peer in (peer for peer in outboxes if peer not in self._busy):
            place = outboxes[peer], folder(self._log.terms.id, peer)
            source = Outbox(*place, max(2 * grace, _SHORTEST_WAIT), private)
            visit = self._visits.setdefault(peer, _Visit(peer, source, at))
            visit.source, visit.present = source, visit.present or peer in listing.present
            if not visit.present and (now >= visit.due or peer in called):
                age = now - self._began
                visit.due = now + min(age, max(grace / 2, age / 8), _LONGEST_PAUSE)
                yield from self._start(peer, self._presence(visit))
            elif now >= visit.due and peer in called and peer not in listing.payloads:
                yield from self._start(peer, self._payload(visit, parts, grace))
        if outboxes and "" not in self._busy:
            names = [records.present_key(at.round, peer) for peer in sorted(listing.present)]
            names += (key for keys in listing.payloads.values() for key in keys)
            before, when = self._hinted
            if now - when >= (_LONGEST_PAUSE if names == before else grace / 8):
                self._hinted = names, now
                yield from self._start("", _hint(at.round, names))

    def see_off(self, at: Agreement, seconds: float) -> Steps[None]:
        """When the swarm has finished: the last presences and reports of those that were there."""
        started, left = (yield do.Now()), [v for v in self._visits.values() if v.present]
        left = [_Visit(visit.peer, visit.source, at) for visit in left]
        while left and (yield do.Now()) - started < seconds:
            for visit in (visit for visit in left if visit.peer not in self._busy):
                errand = self._report(visit) if visit.present else self._presence(visit)
                yield from self._start(visit.peer, errand)
            yield do.Sleep(seconds / 20)
            left = [
                v for v in left if not v.present or self._reported.get(v.peer, at.round) < at.round
            ]

    def _start(self, name: str, errand: Steps[None]) -> Steps[None]:
        visit = self._visits.get(name)

        def guarded() -> Steps[None]:
            try:
                yield from errand
            except Invalid as error:
                if visit:
                    visit.fault = str(error)
            except Exception as error:  # Of the store, not of an outbox.
                self._failure = error
            finally:
                self._busy.discard(name)

        self._busy.add(name)
        yield do.Background(guarded())

    def _presence(self, visit: _Visit) -> Steps[None]:
        at, data = visit.at, (yield do.Collect(visit.source, PRESENT, 1024))
        ours = Presence(self._log.terms.id, at.round, at.manifest, at.hash), visit.peer
        if data is not None and self._log.open(data, Presence) == ours:
            yield do.Create(records.present_key(at.round, visit.peer), data)
            visit.present, visit.due, visit.fault = True, 0, ""
            if lease := self._leases.pop(visit.peer, None):
                yield do.Discard(lease)
            yield from self._report(visit)
        elif not visit.asked:
            visit.asked = True
            yield from self._lease(visit)

    def _report(self, visit: _Visit) -> Steps[None]:
        peer, round = visit.peer, visit.at.round
        if self._reported.get(peer) == round:
            return
        with contextlib.suppress(Invalid):
            data = (yield do.Collect(visit.source, REPORT, records.LARGEST_REPORT)) or b""
            report, signer = self._log.open(data, Report)
            is_new = self._reported.get(peer, round - 2) < report.round <= round
            if is_new and (signer, report.run) == (peer, self._log.terms.id):
                yield do.Create(records.report_key(report.round, peer), data)
                self._reported[peer] = report.round

    def _lease(self, visit: _Visit) -> Steps[None]:
        key = ((yield do.Collect(visit.source, LEASE, 256)) or b"").decode("latin-1")
        peer, round = visit.peer, visit.at.round
        oldest = round - _OLDEST_LEASE * self._log.rules(round).settings.snapshot_every
        name = re.fullmatch(records.LEASE, key)
        if name and name[2] == peer and int(name[1]) >= oldest and key != self._leases.get(peer):
            yield do.Create(key, b"")
            if earlier := self._leases.get(peer):
                yield do.Discard(earlier)
            self._leases[peer] = key

    def _payload(self, visit: _Visit, parts: int, grace: float) -> Steps[None]:
        data = yield do.Collect(visit.source, OFFER, 8000 + 70 * parts)
        if data is None:
            return
        line, _, sent = data.partition(b"\n")
        records.check_nesting(line)  # It will lie deeper in a manifest, which all must parse.
        if (offer := records.parse(line, records.Header).offer).round != visit.at.round:
            return
        header = judging.open_header(self._log, offer.round, line)
        if (offer.peer, offer.parent, len(header.parts)) != (visit.peer, visit.at.hash, parts):
            raise Invalid("made by another key, or for another state or model")
        if offer.content == visit.ticket and not sent:
            return
        visit.tries += 1
        try:
            if offer.content == visit.ticket:
                longer = visit.source.seconds * 2 ** min(visit.tries - 2, 6)
                whole = not self._is_only_reader(offer.round)
                yield do.Relay(visit.source._replace(seconds=longer), header, whole)
                self.fetched.add(offer.key)
            else:
                yield from self._tickets.take(offer)
                yield do.Create(tickets.receipt(offer), b"")
                visit.ticket = offer.content
                yield from self._report(visit)
            visit.fault = ""
        except Invalid as error:
            visit.fault = str(error)
        pause = min(grace * 2.0 ** min(visit.tries - 4, 64), max(grace, _LONGEST_PAUSE))
        visit.due = (yield do.Now()) + pause * (visit.tries > 1)


def _hint(round: int, names: list[str]) -> Steps[None]:
    yield do.Hint(records.round_folder(round), names)
