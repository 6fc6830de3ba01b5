"""Carries out a `Round`'s actions on the anchor. The first host decides, and all do their share."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import actions, outboxes, records
from sparseloco_jax.swarm.protocol.actions import Outbox, Steps, Sum, T, Thinned
from sparseloco_jax.swarm.protocol.records import (
    Header,
    Invalid,
    Manifest,
    Snapshot,
    Span,
    Unreadable,
)
from sparseloco_jax.swarm.store import snapshots
from sparseloco_jax.swarm.store.calls import AllHosts
from sparseloco_jax.swarm.store.parts import Finding, Parts


def _by_payload(count: int, answers: list[list[Finding]]) -> list[list[Any]]:
    """A fault on any host counts."""
    found: list[dict[int, Any]] = [{} for _ in range(count)]
    for number, part, measure, fault in itertools.chain(*answers):
        found[number][part] = fault or found[number].get(part, measure)
    return [[parts[n] for n in range(len(parts))] for parts in found]


def _by_part(answers: list[dict[int, T]]) -> list[T]:
    """Each part's once, though several hosts may hold it."""
    found = {part: value for answer in answers for part, value in answer.items()}
    return [found[part] for part in sorted(found)]


class Peer:
    """It blocks, and knows time only through its store's clock."""

    def __init__(
        self,
        parts: Parts,
        me: str | None = None,
        hosts: AllHosts | None = None,
        loss: Callable[..., float] | None = None,
    ) -> None:
        """`loss` gives the held-out loss of the weights that the anchor is trying out.

        Given rows and a seed, it gives the loss on those.
        """
        if parts.anchor.model != parts.store.log.terms.model:
            raise UserError(
                "This peer's parameters, compressor or outer optimizer are not the swarm's. Use "
                "the founder's settings, and the same release of sparseloco-jax."
            )
        hosts = hosts or AllHosts()
        self.parts, self._store, self._call, self._loss = parts, parts.store, hosts.call, loss
        self.publisher = snapshots.Publisher(parts, hosts)
        self._lease = snapshots.Lease(parts.store, me) if me else None
        self.received = 0
        """The bytes that were downloaded for the rounds that it has applied."""
        self._leased = contextlib.ExitStack()
        self._handlers: dict[type, Callable[..., Any]] = {
            actions.Restore: self._load,
            actions.Arrive: self._arrive,
            actions.Enter: lambda rules: self._call(parts.enter, rules)[0],
            actions.Upload: self._upload,
            actions.Relay: self._relay,
            actions.Download: parts.first,
            actions.Check: self._check,
            actions.Thin: self._thin,
            actions.CheckThinned: self._check_thinned,
            actions.Recall: lambda *given: all(self._call(parts.recall, *given)),
            actions.Squares: lambda of: sum(_by_part(self._call(parts.squares, of))),
            actions.Score: self._score,
            actions.ScoreOn: self._score_on,
            actions.Preserve: self.publisher.preserve,
            actions.Apply: self._apply,
            actions.PutBack: lambda key: any(self._call(parts.put_back, key)),
            actions.MakeUpFor: self.publisher.make_up_for,
            actions.Stall: self.publisher.stall,
        }

    def run(self, steps: Steps[T]) -> T:
        with self._leased:
            return self._store.run(steps, self._handlers)

    def _load(self, snapshot: Snapshot, round: int) -> None:
        self._leased.close()
        if self._lease:
            self._leased.enter_context(self._lease.held(round))
        try:
            self._call(self.parts.load, snapshot)
        except Unreadable:
            raise
        except Invalid as error:
            raise Unreadable(str(error), [records.snapshot_key(snapshot.position.round)]) from None

    def _arrive(self) -> None:
        self._leased.close()
        if self._lease:
            self._lease.reset()

    def _upload(self, header: Header) -> None:
        """The header goes last, so a payload that can be seen is complete."""
        if all(self._call(self.parts.upload, header)):
            self._finish(header, self.parts.own[0])

    def _relay(self, source: Outbox, header: Header, whole: bool) -> None:
        first = self.parts.collected(source, header, 0)
        if all(self._call(self.parts.relay, source, header, whole)):
            self._finish(header, first)

    def _finish(self, header: Header, first: bytes) -> None:
        offer, data = header.offer, header.data + b"\n" + first
        self.parts.keep(offer.round, offer.key, data)
        if self._store.outbox:
            if first:
                self._store.post(outboxes.part(0), first)
            self._store.post(outboxes.OFFER, header.data + outboxes.SENT)
        else:
            self._store.put_back(offer.key, data)

    def _check(self, headers: list[Header]) -> list[list[Any]]:
        return _by_payload(len(headers), self._call(self.parts.check, headers)) if headers else []

    def _check_thinned(self, thinned: Thinned) -> list[Any]:
        return _by_payload(1, self._call(self.parts.check_thinned, thinned))[0]

    def _thin(self, of: Sum, attempt: int) -> tuple[str, ...]:
        return tuple(_by_part(self._call(self.parts.thin, of, attempt)))

    def _score_on(self, header: Header, factor: int, rows: list[list[Span]], seed: int) -> float:
        return self._score([(header, factor)], rows, seed)[0]

    def _score(self, tried: list[tuple[Header, int]], *data: Any) -> list[float]:
        def loss_after(header: Header | None, factor: int) -> float:
            assert self._loss
            self._call(self.parts.try_out, header, factor)
            return self._loss(*data)

        before = loss_after(None, 0)
        return [before - loss_after(*one) for one in tried]

    def _apply(self, manifest: Manifest, signed: bytes, of: Sum) -> str:
        hashes = snapshots.merged(self._call(self.parts.apply, of, manifest.rate))
        self.received += (size := sum(self._call(self.parts.received)))
        round = manifest.round
        self.parts.keep(round, records.manifest_key(round, manifest.attempt), signed)
        if self._lease:
            self._lease.applied(round, size)
        return records.root(hashes)
