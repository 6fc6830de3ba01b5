"""Starting today's format from the last state that a swarm of version 1 agreed on.

Every step can be repeated, and the copy of the new run.json is the write that completes it.
"""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from sparseloco_jax.errors import UserError
from sparseloco_jax.legacy.swarm import buckets, rounds
from sparseloco_jax.legacy.swarm.buckets import EarlierLog
from sparseloco_jax.swarm.anchor import weights
from sparseloco_jax.swarm.anchor.anchor import Anchor, MethodOf
from sparseloco_jax.swarm.anchor.cells import Spread
from sparseloco_jax.swarm.journal import DiskSpool
from sparseloco_jax.swarm.peer import Peer
from sparseloco_jax.swarm.protocol import evidence, records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.log import COPIES, LOG, RUN
from sparseloco_jax.swarm.protocol.records import Agreement, Deal, Membership, Portion, Snapshot
from sparseloco_jax.swarm.store.calls import AllHosts
from sparseloco_jax.swarm.store.parts import Parts
from sparseloco_jax.swarm.store.snapshots import Publisher
from sparseloco_jax.swarm.store.store import Store


class Filling(NamedTuple):
    """What today's format says, and version 1 left to the code of its day."""

    config: Callable[[dict[str, Any]], dict[str, Any]]
    portions: tuple[Portion, ...] = (Portion(),)
    deals: Callable[[Agreement], tuple[Deal, ...]] = lambda _: ()
    """What is still to be read at an agreement."""
    files: Mapping[str, bytes] = {}
    unread: tuple[str, ...] = ()


def own_defaults(compressor: bool, outer: bool) -> Filling:
    """For a loop of the founder's own, which leaves these chains to their defaults."""
    defaults = {"k": 128, "error_decay": 0.95} if compressor else {}
    defaults |= {"outer_learning_rate": 1.0} if outer else {}
    return Filling(lambda config: defaults | config)


def _write(store: Store, key: str, data: bytes) -> None:
    if store.create(key, data) != data:
        store.insist(lambda: store.backend.replace(key, data))


def _stop_first_release(store: Store, log: EarlierLog, key: Key) -> None:
    """Its peers pass over amendments. They find themselves revoked, in the last members they can
    read. The version after that, which 0783f1b and today's readers go by, has them all again."""
    if log.signs_presences or (log.founded_by and f"members/{log.members.version - 1}" in log.held):
        return
    table = {peer: msgspec.structs.asdict(member) for peer, member in log.members.table.items()}
    last = max(records.by_number(store.keys("members"), "members", ""))
    true, run = log.members.version if log.founded_by else last + 2, {"run": log.terms.id}
    revoked = {peer: member | {"revoked": True} for peer, member in table.items()}
    for members in (
        {"version": true, "table": table, "founded_by": log.terms.founder},
        {"version": true - 1, "table": revoked},
    ):
        store.create(f"members/{members['version']}", buckets.sign("Members", run | members, key))


def _stop(store: Store, log: EarlierLog, key: Key, round: rounds.EarlierRound) -> None:
    """In the place of the open round's next attempt at a manifest, unless a sealer is first."""
    (number, head), at = log.last_amendment, round.number
    taken = records.by_number(store.keys("amendments"), "amendments", "")
    passed = [round.attempt - 1, *(a.attempt for a in log.amendments if a.round == at)]
    attempt = max(passed + list(round.listing.attempts if round.rules.finished else ())) + 1
    values = {"run": log.terms.id, "number": max([number, *taken]) + 1, "previous": head}
    values |= {"round": at, "attempt": attempt, "start": at, "rounds": at, "rollback": None}
    values |= {"progress": 0, "settings": buckets.STOP, "config": {}, "round_tokens": None}
    store.create(records.manifest_key(at, attempt), buckets.sign("Amendment", values, key))


def upgrade(store: Store, key: Key, params: Any, methods: MethodOf, filling: Filling) -> int:
    """Gives the round from which the swarm is in today's format."""
    store.run(store.log.require_founder(key))
    if not isinstance(log := store.log, EarlierLog):
        _write(store, RUN, log.held[RUN])
        return log.terms.start.round
    like, config = weights.shapes(params), filling.config(log.terms.config)
    with tempfile.TemporaryDirectory(prefix="sparseloco-") as scratch:
        old = rounds.anchor_of(log, like, methods, Path(scratch))
        peer, round = (
            Peer(Parts(store, old, DiskSpool(Path(scratch, "downloads")))),
            rounds.EarlierRound(log),
        )
        new = (
            old
            if log.in_cells
            else Anchor.for_founding(like, methods, config, Spread.of(like), None)
        )
        peer.run(round.reload())
        _stop_first_release(store, log, key)
        while not log.stop:
            _stop(store, log, key, round)
            peer.run(round.catch_up(wary=True))
        stop, signed = log.stop
        for inside in "", COPIES:
            _write(store, f"{inside}amendments/{stop.number}", signed)

        today = buckets.Upgraded(store, round.number)
        publisher = Publisher(Parts(today, new, {}), AllHosts())

        def carried_over(at: Agreement, stored: Snapshot | None = None) -> Agreement:
            """Writes the snapshot of the state that `old` holds, or else of a `stored` one."""
            if not log.in_cells:
                if stored:
                    peer.parts.load(stored)
                new.assign(*old.trees)
                at = replace(at, state=records.root(new.hashes()))
            at = replace(at, members=0, deals=filling.deals(at))
            if stored and log.in_cells:
                index = replace(stored, body=msgspec.Raw(at.data))
            else:
                index, upload = publisher.freeze(at)
                if not upload():
                    raise UserError(f"The snapshot of round {at.round} could not be written.")
            _write(today, records.snapshot_key(at.round), index.data)
            return at

        start, milestones = carried_over(round.agreement), []
        for number in (n for n in store.run(evidence.milestones(log)) if n < start.round):
            try:
                stored = store.run(evidence.snapshot(log, number))
                milestones.append(carried_over(stored.position, stored).hash)
            except records.Unreadable as error:
                store.say(f"The milestone of round {number} is damaged in {error.keys[0]}.")

    if files := {name: records.sha256(data) for name, data in filling.files.items()}:
        config = config | {"files": log.file_hashes | files}
    terms = replace(
        log.terms,
        **{"founder": key.public, "model": new.model, "cells": new.cells, "config": config},
        **{"portions": filling.portions, "start": start, "milestones": tuple(milestones)},
        unread=filling.unread,
        continues=records.sha256(log.held[RUN]),
    )
    store.run(log.refresh())
    entries: list[Any] = [Membership(terms.id, 1, terms.hash, log.members.table)]
    for number, amendment in enumerate(log.amendments[:-1], 1):
        config, back = filling.config(amendment.config), amendment.rollback
        changes = {"config": config, "rollback": back and replace(back, members=0)}
        entries.append(replace(amendment, number=number, previous=entries[-1].hash, **changes))
    objects = {records.file_key(records.sha256(data)): data for data in filling.files.values()}
    for number, entry in enumerate(entries, 1):
        names = [f"{LOG}/{number}", f"{COPIES}{LOG}/{number}"]
        if getattr(entry, "round", None) == start.round:
            names.append(records.manifest_key(entry.round, entry.attempt))
        objects |= dict.fromkeys(names, records.sign(entry, key))
    objects |= {buckets.KEPT: log.held[RUN]} | dict.fromkeys(
        [COPIES + RUN, RUN], records.sign(terms, key)
    )
    for name, data in objects.items():
        _write(today, name, data)
    return start.round
