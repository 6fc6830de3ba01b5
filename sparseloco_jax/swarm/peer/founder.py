"""What a swarm's founder does: start it, and say who takes part."""

import contextlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import msgspec

from sparseloco_jax import hosts
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.peer import key_files
from sparseloco_jax.swarm.peer.chains import Chain, method_of
from sparseloco_jax.swarm.protocol import keys, records
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.state import layouts, placement
from sparseloco_jax.swarm.state.anchor import MethodOf
from sparseloco_jax.swarm.store import founding, frontier
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.crew import Crew
from sparseloco_jax.swarm.store.depot import Depot
from sparseloco_jax.swarm.store.retries import Store
from sparseloco_jax.transforms import arguments

PATIENCE = 20
"""Seconds for which a one-off command tries a store that does not answer."""
Location = Path | str
_log = logging.getLogger(__name__)


def open_charter(store: Location, founder: str | None = None, *, writes: bool = True) -> Charter:
    """For a one-off command."""
    return Charter(Store(Bucket(str(store)), patience=PATIENCE), founder, writes=writes)


def open_as_founder(store: Location, key: Location | None) -> tuple[Charter, keys.Key]:
    """A key that has been offered the swarm accepts it by acting as its founder."""
    charter, signer = open_charter(store), key_files.load(key)
    if signer.public == charter.offered_to:
        accept(store, key=key)
        _log.info("This key has accepted the swarm, and is its founder now.")
        charter = open_charter(store)
    charter.require_founder(signer)
    return charter, signer


def warn_if_stuck(charter: Charter) -> None:
    """Of a change that is made all the same, as it may shut out a thief."""
    admitted = [member for member in charter.members.table.values() if not member.revoked]
    if not any(member.seals for member in admitted):
        _log.warning("No peer may seal now, so the swarm waits. Admit one with --seals True.")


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


def keygen(key: Location | None = None) -> str:
    """The public key of a key file, which is made if it does not exist."""
    return key_files.load(key, make=True).public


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
) -> None:
    """Starts a swarm whose first anchor is `params`, with `key` as its founder and first member.

    It ends after `rounds` rounds, or never. With `fragments`, each round carries one of that many
    slices of the model, and `rounds` is a multiple of it. `config` is JSON data that all peers
    read as `Exchange.config`, and that `amend` can change. `Exchange` explains the rest.

    The peers of a `sharded` swarm keep the anchor on their devices, and each host moves only its
    share. That is the default from 4M weights on. If `params` lie on several hosts, all call this.
    """
    arguments.check_choice("over", over, ("senders", "replicas"))
    if rounds is not None:
        arguments.check_integer("rounds", rounds, 1)
    arguments.check_integer("fragments", fragments, 1, 256)
    if (rounds or 0) % fragments:
        raise UserError(f"rounds ({rounds}) must be a multiple of fragments ({fragments}).")
    config = as_config(config or {})
    methods = method_of(compressor, outer, over=over, fragments=fragments)
    terms = {"over": over, "rounds": rounds, "fragments": fragments}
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
    like = placement.shapes(params)
    anchor = layouts.for_founding(like, methods, config, sharded)
    together = any(
        x.sharding and not x.sharding.is_fully_addressable for x in jax.tree.leaves(like)
    )
    first = hosts.is_first() or not together
    crew = Crew(hosts.Channel() if together and anchor.in_place else None)
    if together and not anchor.in_place:
        params = placement.fetch(params)
    if first or anchor.in_place:
        anchor.start(params)
    agreed = hosts.together if together else contextlib.nullcontext
    with agreed():
        store = Store(Bucket(url, make=True), patience=PATIENCE)
    with agreed():
        if first:
            try:
                founder = key_files.load(key, make=True)
                founding.found(store, founder, anchor, settings, config=config, crew=crew, **terms)
            finally:
                crew.dismiss()
        elif anchor.in_place:
            crew.serve(Depot(store, anchor, {}))


def admit(
    store: Location,
    public_key: str,
    *,
    key: Location | None = None,
    name: str | None = None,
    seals: bool | None = None,
) -> None:
    """Lets a peer take part. `key` is the founder's.

    It only sends payloads, unless `seals=True` lets it also decide who counts in a round. One that
    is admitted already keeps what is not given.
    """
    peer = keys.parse_public(public_key)
    charter, signer = open_as_founder(store, key)
    charter.admit(signer, peer, name, seals=seals)
    warn_if_stuck(charter)


def revoke(store: Location, peer: str, *, key: Location | None = None) -> None:
    """Shuts out a peer, given by name or public key. `key` is the founder's."""
    charter, signer = open_as_founder(store, key)
    charter.revoke(signer, peer)
    warn_if_stuck(charter)


def hand_over(store: Location, public_key: str, *, key: Location | None = None) -> None:
    """Offers the founder's rights to another key. `key` is the founder's, until that one accepts.

    A later offer replaces this one, and one to the founder's own key withdraws it.
    """
    new = keys.parse_public(public_key)
    charter, signer = open_as_founder(store, key)
    charter.offer(signer, new)


def accept(store: Location, *, key: Location | None = None) -> None:
    """Takes the founder's rights, for good, with the key that they were offered to."""
    charter = open_charter(store)
    frontier.open_round(charter)  # Puts an amendment that was cut short into the log, while it can.
    charter.accept(key_files.load(key))
