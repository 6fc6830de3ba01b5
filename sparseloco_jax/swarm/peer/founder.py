"""What a swarm's founder does: start it, and say who takes part."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.peer import key_files
from sparseloco_jax.swarm.peer.chains import Chain, method_of
from sparseloco_jax.swarm.protocol import keys, records
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.state.anchor import Anchor
from sparseloco_jax.swarm.store import founding
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.retries import Store
from sparseloco_jax.transforms import arguments

PATIENCE = 20
"""Seconds for which a one-off command tries a store that does not answer."""
Location = Path | str


def open_charter(store: Location, founder: str | None = None, *, writes: bool = True) -> Charter:
    """For a one-off command."""
    return Charter(Store(Bucket(str(store)), patience=PATIENCE), founder, writes=writes)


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
) -> None:
    """Starts a swarm whose first anchor is `params`, with `key` as its founder and first member.

    It ends after `rounds` rounds, or never. With `fragments`, each round carries one of that many
    slices of the model, and `rounds` is a multiple of it. `config` is JSON data that all peers
    read as `Exchange.config`, and that `amend` can change. `Exchange` explains the rest.
    """
    arguments.check_choice("over", over, ("senders", "replicas"))
    if rounds is not None:
        arguments.check_integer("rounds", rounds, 1)
    arguments.check_integer("fragments", fragments, 1, 256)
    if (rounds or 0) % fragments:
        raise UserError(f"rounds ({rounds}) must be a multiple of fragments ({fragments}).")
    config = as_config(config or {})
    anchor = Anchor(params, method_of(compressor, outer, over=over, fragments=fragments), config)
    anchor.start(params)
    target = Store(Bucket(str(store), make=True), patience=PATIENCE)
    founder = key_files.load(key, make=True)
    founding.found(
        target,
        founder,
        anchor,
        settings or Settings(),
        over=over,
        rounds=rounds,
        fragments=fragments,
        config=config,
    )


def admit(
    store: Location,
    public_key: str,
    *,
    key: Location | None = None,
    name: str | None = None,
    seals: bool | None = None,
) -> None:
    """Lets a peer take part. `key` is the founder's.

    With `seals=False` it only sends payloads. A new peer may seal; a known one keeps its rights.
    """
    open_charter(store).admit(key_files.load(key), keys.parse_public(public_key), name, seals=seals)


def revoke(store: Location, peer: str, *, key: Location | None = None) -> None:
    """Shuts out a peer, given by name or public key. `key` is the founder's."""
    open_charter(store).revoke(key_files.load(key), peer)


def hand_over(store: Location, public_key: str, *, key: Location | None = None) -> None:
    """Gives the founder's rights to another key, for good. `key` is the present founder's."""
    open_charter(store).hand_over(key_files.load(key), keys.parse_public(public_key))
