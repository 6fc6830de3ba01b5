"""Opening a swarm's store, and reading its anchor with no key."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sparseloco_jax.errors import UserError
from sparseloco_jax.legacy.swarm import buckets as legacy
from sparseloco_jax.legacy.swarm import journals, rounds
from sparseloco_jax.swarm.anchor.anchor import Anchor, MethodOf
from sparseloco_jax.swarm.anchor.cells import Spread
from sparseloco_jax.swarm.anchor.on_disk import AnchorOnDisk
from sparseloco_jax.swarm.anchor.weights import Weights
from sparseloco_jax.swarm.journal import DiskSpool
from sparseloco_jax.swarm.peer import Peer
from sparseloco_jax.swarm.protocol.round import Round
from sparseloco_jax.swarm.store.bucket import Bucket, is_web
from sparseloco_jax.swarm.store.parts import Parts
from sparseloco_jax.swarm.store.store import Store

Location = Path | str
PATIENCE = 20
"""Seconds for which a one-off command tries a store that does not answer."""
upgrade_journal, require_upgraded = journals.upgrade, legacy.require_upgraded


def opened(store: Store, founder: str | None = None, *, writes: bool, url: str = "STORE") -> Store:
    """With its `log`. Unless it `writes`, that may be the log of an earlier release."""
    store = legacy.opened(store, url, writes=writes)
    if founder and not legacy.stands_behind(store, founder):
        raise UserError(f"This swarm was founded by {store.log.founders[0]}, not by {founder}.")
    return store


def open_store(
    place: Location,
    founder: str | None = None,
    *,
    writes: bool = False,
    patience: float = PATIENCE,
    say: Callable[[str], None] = lambda _: None,
) -> Store:
    """For a one-off command."""
    store = Store(Bucket(url := str(place)), say=say, patience=patience)
    if writes and is_web(url):
        raise UserError(
            f"{url} can only be read. A contributor gives --outbox, a bucket of its own. The "
            "founder and the sealers name the store as s3://BUCKET/PATH."
        )
    return opened(store, founder, writes=writes, url=url)


def read_anchor(
    store: Store, like: Any, methods: MethodOf, round: int | None, scratch: Path | None = None
) -> tuple[Any, int]:
    """The weights before `round`, or the newest, and their round.

    They are laid out as `like` is, or else mapped from files on the disk of the folder `scratch`.
    """
    store = store if round is None else store.at(round)
    terms, anchor = store.log.terms, rounds.anchor_of(store.log, like, methods, scratch)
    if anchor is None:
        chains = like, methods, terms.config
        anchor = (
            AnchorOnDisk(*chains, terms.cells, scratch)
            if scratch
            else Anchor(*chains, Spread.of(like), terms.cells)
        )
    follower = (rounds.EarlierRound if isinstance(store.log, legacy.EarlierLog) else Round)(
        store.log
    )
    with tempfile.TemporaryDirectory(prefix="sparseloco-") as spool:
        peer = Peer(Parts(store, anchor, DiskSpool(Path(spool, "downloads"))))
        peer.run(follower.reload() if round is None else follower.go_to(round))
    on_devices = isinstance(anchor, Anchor) and not scratch
    return Weights(anchor, like).anchor().whole if on_devices else anchor.params, follower.number
