"""What a swarm's founder does: start it, say who takes part, change it, and hand it over."""

import contextlib
import functools
import json
import logging
import os
import re
import secrets
import uuid
from collections.abc import Mapping
from typing import Any, Literal

import jax
import msgspec

from sparseloco_jax import hosts
from sparseloco_jax.errors import UserError
from sparseloco_jax.legacy.swarm import upgrading
from sparseloco_jax.settings import nested, updated
from sparseloco_jax.swarm import key_files, opening
from sparseloco_jax.swarm.anchor import weights
from sparseloco_jax.swarm.anchor.anchor import Anchor, Chain, MethodOf, method_of, thinned_payloads
from sparseloco_jax.swarm.anchor.cells import Spread
from sparseloco_jax.swarm.opening import PATIENCE, Location
from sparseloco_jax.swarm.protocol import amending, keys, log, membership, records, walk
from sparseloco_jax.swarm.protocol.ratings import ROUNDS, Rating, Standings
from sparseloco_jax.swarm.protocol.records import Agreement, Member, Membership, Portion, Terms
from sparseloco_jax.swarm.protocol.rules import NEVER, Period, outer_setting, pace_of
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.store import public, snapshots
from sparseloco_jax.swarm.store.bucket import Bucket, is_web
from sparseloco_jax.swarm.store.calls import AllHosts
from sparseloco_jax.swarm.store.clock import TRANSFERS
from sparseloco_jax.swarm.store.parts import Parts, SharedState, snapshot_part
from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.transforms import arguments, rule

_CHUNK = 4096
"""Of the default compressor."""
_SYNC_EVERY = 15
"""The steps that a round of one's own loop is taken to have, for the defaults of a stride."""
IN_TRAINER = {"k": "compress.k"} | {
    f"outer_{name}": f"outer.{name}" for name in ("learning_rate", "stride", "keep")
}
"""What the trainer calls those settings that a loop of one's own has too."""
_log = logging.getLogger(__name__)


def keygen(key: Location | None = None) -> str:
    """The public key of a key file, which is made if it does not exist."""
    return key_files.load(key, make=True).public


def as_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """As every peer will read it back."""
    if taken := values.keys() & {"trainer", "files"}:
        raise UserError(f"config cannot have the key {min(taken)!r}: the swarm uses it itself.")
    try:
        text = json.dumps(dict(values), allow_nan=False)
        records.check_nesting(b"[[[%b]]]" % text.encode())  # As deep as it will lie.
        return msgspec.json.decode(text)
    except (TypeError, ValueError, RecursionError, records.Invalid) as error:
        raise UserError(f"config must be plain JSON data: {error}.") from None


def merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    tables = (n for n in new if isinstance(old.get(n), Mapping) and isinstance(new[n], Mapping))
    return {**old, **new, **{name: merged(old[name], new[name]) for name in tables}}


def _unread(
    compressor: Chain | None, outer: Chain | None, config: Mapping[str, Any]
) -> tuple[str, ...]:
    """The settings of the default chains on which fixed ones do not depend."""
    chains = {"k": compressor, "outer_learning_rate": outer}
    return tuple(n for n, x in chains.items() if x and not callable(x) and n not in config)


def _unthinnable(methods: MethodOf, params: Any, config: dict[str, Any]) -> tuple[str, ...]:
    """So that no amendment asks for a thinned average that these chains cannot give."""
    like, method = weights.shapes(params), methods(config)._replace(keep=1)
    with contextlib.suppress(UserError):
        thinned_payloads(method, like, method.payloads(like))
        return ()
    return ("outer_keep",)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _check_ranges(config: Mapping[str, Any], k: int = 1) -> None:
    try:
        if (stride := config.get("outer_stride", 0)) != 0:
            arguments.check_positive("stride", stride)
        arguments.check_integer("keep", config.get("outer_keep", 0), 0, _CHUNK)
        arguments.check_integer("k", k, 1, _CHUNK)
    except ValueError as error:  # They may have come from the command line.
        raise UserError(str(error)) from None


def create(
    store: Location,
    params: Any,
    *,
    key: Location | None = None,
    settings: Settings | None = None,
    rounds: int | None = None,
    compressor: Chain | None = None,
    outer: Chain | None = None,
    over: Literal["senders", "replicas"] = "senders",
    fragments: int = 1,
    config: Mapping[str, Any] | None = None,
    sharded: bool | None = None,
    stride: float | None = None,
    keep: int | None = None,
) -> None:
    """Starts a swarm whose first anchor is `params`, with `key` as its founder and first member.

    It ends after `rounds` rounds, or never. With `fragments`, each round carries one of that many
    slices of the model, and `rounds` is a multiple of it. `config` is JSON data that all peers
    read as `Exchange.config`, and that `amend` can change. `Exchange` explains the rest.

    The average is scaled to `stride` times the length of a peer's own progress. That is the
    default, unless you give a chain, `config["outer_learning_rate"]` or `stride=0`. With `keep`,
    peers download only the sealers' average, thinned to that many entries of each chunk.

    In a `sharded` swarm a peer's devices share the anchor out, and each host moves only its share.
    That is the default from 16M weights on. If `params` lie on several hosts, all call this.
    """
    arguments.check_choice("over", over, ("senders", "replicas"))
    if rounds is not None:
        arguments.check_integer("rounds", rounds, 1)
    arguments.check_integer("fragments", fragments, 1, 256)
    if (rounds or 0) % fragments:
        raise UserError(f"rounds ({rounds}) must be a multiple of fragments ({fragments}).")
    config = as_config({**(config or {}), **_given(outer_stride=stride, outer_keep=keep)})
    if compressor is None and outer is None and "outer_learning_rate" not in config:
        config.setdefault("outer_stride", rule.STRIDE)
    _check_ranges(config)
    if compressor is None and config.get("outer_stride"):
        arguments.check_integer("k", k := config.get("k", 128), 1, _CHUNK)
        decay, ahead = rule.feedback(_SYNC_EVERY, k / _CHUNK)
        config = {"error_decay": decay, "outer_step_ahead": ahead} | config
    if outer is None and config.get("outer_stride") and "outer_learning_rate" not in config:
        cycles = rounds and rounds // fragments
        config.setdefault("outer_warmup_rounds", rule.warmup_rounds(_SYNC_EVERY, cycles))
    methods = method_of(compressor, outer, over=over, fragments=fragments)
    unread = _unread(compressor, outer, config)
    unread += _unthinnable(methods, params, config) if compressor else ()
    terms = {"over": over, "rounds": rounds, "fragments": fragments, "unread": unread}
    establish(str(store), key, params, methods, config, settings or Settings(), sharded, **terms)


def establish(
    url: str,
    key: Location | None,
    params: Any,
    methods: MethodOf,
    config: dict[str, Any],
    settings: Settings,
    sharded: bool | None,
    **terms: Any,
) -> None:
    """If `params` lie on several hosts, all of them call it, and each uploads its own cells."""
    like = weights.shapes(params)
    anchor = Anchor.for_founding(like, methods, config, Spread.of(like), sharded)
    anchor.start(params)
    shardings = (x.sharding for x in jax.tree.leaves(like))
    together = any(sharding and not sharding.is_fully_addressable for sharding in shardings)
    calls = AllHosts.of_the_job() if together else AllHosts()
    agreed = hosts.together if together else contextlib.nullcontext
    with agreed():
        store = Store(Bucket(url, make=True), patience=PATIENCE)
    with agreed():
        if together and not hosts.is_first():
            return calls.serve(Parts(store, anchor, {}))
        try:
            founder, terms = key_files.load(key, make=True), terms | {"cells": anchor.cells}
            found(store, founder, anchor, settings, config=config, calls=calls, **terms)
            with contextlib.suppress(OSError):
                place = url if "://" in url else os.path.abspath(os.path.expanduser(url))
                key_files.store_note(key, store.log.terms.id).write_bytes(os.fsencode(place))
        finally:
            calls.dismiss()
    return None


def require_empty(store: Store) -> None:
    if store.get(log.RUN, 0) is not None:
        raise UserError("This store holds a swarm already. Join it, or choose another path.")
    # Pruning would take them for its own.
    ours = r"(copies/)?log/\d+|copies/run\.json|snapshots/\d+/index|rounds/\d+/manifest\.\d+"
    found = (
        key for folder in ("log", "copies", "snapshots", "rounds") for key in store.keys(folder)
    )
    if remains := next((key for key in found if re.fullmatch(ours, key)), None):
        raise UserError(
            f"This store holds no run.json, but {remains} looks like the remains of a swarm. "
            "If it is, delete its log/, copies/, rounds/ and snapshots/, or choose another."
        )


def probe(store: Store) -> None:
    """Refuses a store that does not pick exactly one winner among writers of one key."""
    for key in (f"probes/{uuid.uuid4().hex}" for _ in range(3)):
        race = store.clock.parallel(
            functools.partial(store.create, key), (bytes([n]) for n in range(TRANSFERS))
        )
        seen = {*race, store.get(key, 1)}
        # A store that limits the rate of writes may have turned all the losers away untried.
        again = store.insist(functools.partial(store.backend.create, key, b""))
        listed = key in store.keys("probes")
        store.discard(key)
        if len(seen) != 1 or again or not listed:
            fault = "let several writers create one object" if listed else "lists new objects late"
            raise UserError(
                f"This store {fault}, so peers could not agree through it. Use one that honours "
                "create-if-absent (If-None-Match) and is strongly consistent."
            )


def found(
    store: Store,
    key: keys.Key,
    anchor: SharedState,
    settings: Settings,
    *,
    config: dict[str, Any] | None = None,
    files: Mapping[str, bytes] | None = None,
    calls: AllHosts | None = None,
    **given: Any,
) -> Store:
    """Snapshot 0, the founder's own admission, and last run.json, which makes it a swarm."""
    require_empty(store)
    probe(store)
    publisher = snapshots.Publisher(Parts(store, anchor, {}), calls or AllHosts())
    facts: dict[str, Any] = {"id": secrets.token_hex(32), "over": "senders", "cells": 1}
    facts |= {"rounds": None, "round_tokens": None, "portions": (Portion(),), **given}
    start = Agreement(0, records.root(publisher.hashes()), facts["id"], 0, {}, 0)
    hashes = {name: records.sha256(data) for name, data in (files or {}).items()}
    facts["config"] = (config or {}) | ({"files": hashes} if hashes else {})
    terms = Terms(founder=key.public, settings=settings, model=anchor.model, start=start, **facts)
    first = Membership(terms.id, 1, terms.hash, {key.public: Member("founder", 0, seals=True)})
    objects = {records.file_key(records.sha256(data)): data for data in (files or {}).values()}
    for name, record in (f"{log.LOG}/1", first), (log.RUN, terms):
        objects |= dict.fromkeys([log.COPIES + name, name], records.sign(record, key))
    written = (store.create(name, data) == data for name, data in objects.items())
    if not (publisher.freeze(start).write(store) and all(written)):
        raise UserError("Another swarm is being created in this store. Choose another path.")
    return opening.opened(store, writes=True)


def open_as_founder(place: Location, key: Location | None) -> tuple[Store, keys.Key]:
    """A key that has been offered the swarm accepts it by acting as its founder."""
    if is_web(str(place)):  # As in the command that a contributor's `join` prints.
        with contextlib.suppress(FileNotFoundError):
            note = key_files.store_note(key, opening.open_store(place).log.terms.id)
            place = os.fsdecode(note.read_bytes())
    store, signer = opening.open_store(place, writes=True), key_files.load(key)
    if signer.public == store.log.offered_to:
        accept(place, key=key)
        _log.info("This key has accepted the swarm, and is its founder now.")
    store.run(store.log.require_founder(signer))
    return store, signer


def _warn_if_stuck(store: Store) -> None:
    """Of a change that is made all the same, as it may shut out a thief."""
    if not any(member.seals and not member.revoked for member in store.log.members.table.values()):
        _log.warning("No peer may seal now, so the swarm waits. Admit one with --seals True.")


def admit(
    store: Location,
    public_key: str,
    *,
    key: Location | None = None,
    name: str | None = None,
    seals: bool | None = None,
    outbox: str | None = None,
) -> None:
    """Lets a peer take part. `key` is the founder's.

    It only sends payloads, unless `seals=True` lets it also decide who counts in a round. With
    `outbox`, the public address of its own bucket, it need not write to the store. One that is
    admitted already keeps what is not given; `outbox=""` takes that away.
    """
    admit_all(store, {keys.parse_public(public_key): name}, key, seals, outbox)


def admit_all(
    place: Location,
    names: Mapping[str, str | None],
    key: Location | None,
    seals: bool | None,
    outbox: str | None = None,
) -> None:
    store, signer = open_as_founder(place, key)
    private = store.log.history.period(NEVER).settings.private_outboxes
    outbox = outbox and public.checked(outbox, private)
    store.run(membership.admit(store.log, signer, names, seals, outbox))
    _warn_if_stuck(store)


def members(store: Location) -> dict[str, Member]:
    """By public key, with each one's `name`, `slot`, `seals`, `outbox` and `revoked`."""
    return dict(opening.open_store(store).log.members.table)


def ratings(store: Location, rounds: int = ROUNDS) -> dict[str, Rating]:
    """By public key, of the peers that were scored in the last `rounds` rounds."""
    arguments.check_integer("rounds", rounds, 1)
    opened, standings = opening.open_store(store), Standings()
    until = opened.run(walk.open_round(opened.log)).number
    opened.run(standings.read(opened.log, until, most=rounds))
    return standings.ratings


def revoke(store: Location, peer: str, *, key: Location | None = None) -> None:
    """Shuts out a peer, given by name or public key. `key` is the founder's."""
    opened, signer = open_as_founder(store, key)
    opened.run(membership.revoke(opened.log, signer, peer))
    _warn_if_stuck(opened)


def hand_over(store: Location, public_key: str, *, key: Location | None = None) -> None:
    """Offers the founder's rights to another key. `key` is the founder's, until that one accepts.

    A later offer replaces this one, and one to the founder's own key withdraws it.
    """
    new = keys.parse_public(public_key)
    opened, signer = open_as_founder(store, key)
    opened.run(membership.offer(opened.log, signer, new))


def accept(store: Location, *, key: Location | None = None) -> None:
    """Takes the founder's rights, for good, with the key that they were offered to."""
    opened = opening.open_store(store, writes=True)
    opened.run(walk.open_round(opened.log))  # Logs an amendment that was cut short, while it can.
    opened.run(membership.accept(opened.log, key_files.load(key)))


def revision(
    settings: Settings | Mapping[str, Any] | None = None,
    rounds: int | None = None,
    k: int | None = None,
    outer_learning_rate: float | None = None,
    config: Mapping[str, Any] | None = None,
    stride: float | None = None,
    keep: int | None = None,
) -> amending.Revise:
    """The changes that `amend` is asked for, to be made to whatever holds by then."""
    if rounds is not None:
        arguments.check_integer("rounds", rounds, 1, 10**9)
    chains = _given(k=k, outer_learning_rate=outer_learning_rate)
    chains |= _given(outer_stride=stride, outer_keep=keep)

    def revise(old: Period) -> Period:
        rules = (
            settings if isinstance(settings, Settings) else updated(old.settings, settings or {})
        )
        if pace_of(old.config):
            from sparseloco_jax.swarm.trainer.amendments import amended  # It loads the trainer.

            if rounds is not None:
                raise UserError("This swarm runs the trainer, whose length is given in steps.")
            changes = merged(config or {}, nested((IN_TRAINER[n], x) for n, x in chains.items()))
            trainer = merged(old.config["trainer"], as_config(amended(old, changes)))
            return old._replace(settings=rules, config=old.config | {"trainer": trainer})
        changes = as_config({**(config or {}), **chains})
        if "outer_learning_rate" in changes and outer_setting(old.config, "stride"):
            changes.setdefault("outer_stride", 0)  # As at the founding.
        if fixed := changes.keys() & {"outer_warmup_rounds", "outer_step_ahead"}:
            raise UserError(f"{min(fixed)} is fixed at the founding, and cannot be amended.")
        if changes.get("outer_stride") and "outer_learning_rate" not in changes:
            amending.require_no_rate(old.config, old.config.get("outer_learning_rate", 1))
        _check_ranges(changes)
        new = merged(old.config, changes)
        if new.get("k") != old.config.get("k"):
            _check_ranges({}, new["k"])
        rate = new.get("outer_learning_rate")
        is_rate = isinstance(rate, int | float) and rate > 0
        if rate != old.config.get("outer_learning_rate") and not is_rate:
            raise UserError(f"outer_learning_rate must be a number above 0, not {rate!r}.")
        return old._replace(settings=rules, config=new, rounds=rounds or old.rounds)

    return revise


def steer(
    store: Store, key: keys.Key, revise: amending.Revise, back_to: int | None = None
) -> records.Amendment:
    """Changes the swarm's terms, and with `back_to` its state."""
    store.run(store.log.require_founder(key))
    milestone = None
    try:
        if back_to is not None:  # Every peer will have to load it, so all of it is checked first.
            milestone = store.run(amending.milestone(store.log, back_to))
            check = functools.partial(snapshot_part, store, milestone, limit=records.LARGEST_PART)
            store.clock.parallel(lambda n: len(check(n)), range(len(milestone.parts)))
    except records.Unreadable as error:
        advice = "Restore it from a backup, or choose another round."
        raise records.Damaged(error.keys, advice) from None
    return store.run(
        amending.amend(store.log, key, revise, milestone.position if milestone else None)
    )


def amend(
    store: Location,
    *,
    key: Location | None = None,
    settings: Settings | Mapping[str, Any] | None = None,
    rounds: int | None = None,
    k: int | None = None,
    outer_learning_rate: float | None = None,
    config: Mapping[str, Any] | None = None,
    stride: float | None = None,
    keep: int | None = None,
) -> int:
    """Changes a swarm, even one that has finished. Returns the first round under the new terms.

    What is not given stays as it is. A lower quorum holds at once.

    Args:
      store: the swarm.
      key: the founder's key file.
      settings: all the rules, or a dict of those that change.
      rounds: the round at which the swarm ends.
      k: entries kept in each chunk. It is `config["k"]`, which the default compressor reads.
      outer_learning_rate: likewise, for the default outer optimizer. It ends the swarm's stride,
        unless `stride` is given with it.
      config: changes to `Exchange.config`; for the trainer, such as `{"steps": 2000}`.
      stride: as for `create`; 0 for none.
      keep: likewise.
    """
    revise = revision(settings, rounds, k, outer_learning_rate, config, stride, keep)
    return steer(*open_as_founder(store, key), revise).start


def rollback(store: Location, round: int, *, key: Location | None = None, **changes: Any) -> int:
    """Goes on from the milestone of `round`, and returns the number of the round that does so.

    The members and the settings stay, but for `changes`, which are those of `amend`. The swarm's
    end moves, so that it has as much left to do as it had at the milestone.
    """
    arguments.check_integer("round", round, 0)
    revise = revision(**changes)
    return steer(*open_as_founder(store, key), revise, round).start


def upgrade(
    store: Location,
    params: Any,
    *,
    key: Location | None = None,
    compressor: Chain | None = None,
    outer: Chain | None = None,
) -> int:
    """Brings a swarm that an earlier release founded to today's format. Returns its open round.

    It goes on from the last state that its peers agreed on, and those that still run the earlier
    release stop. `params` gives the shapes, and the chains are those that `Exchange` is given.
    `key` is the founder's. If it is cut short, call it again.
    """
    opened = opening.open_store(store)
    if "trainer" in (terms := opened.log.terms).config:
        raise UserError("This swarm runs the trainer. Upgrade it with: sparseloco swarm upgrade")
    methods = method_of(compressor, outer, over=terms.over, fragments=terms.fragments)
    defaults = upgrading.own_defaults(compressor is None, outer is None)
    unread = _unread(compressor, outer, terms.config) + _unthinnable(methods, params, terms.config)
    filling = defaults._replace(unread=unread)
    return upgrading.upgrade(opened, key_files.load(key), params, methods, filling)
