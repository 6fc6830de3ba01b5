"""Writing a new swarm into an empty store."""

import secrets
from typing import Any, Literal

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm import records, snapshots
from sparseloco_jax.swarm.charter import RUN, Charter
from sparseloco_jax.swarm.keys import Key
from sparseloco_jax.swarm.records import Member, Members, Position, Run
from sparseloco_jax.swarm.settings import Settings
from sparseloco_jax.swarm.shared import Shared
from sparseloco_jax.swarm.store import Store, probe


def require_empty(store: Store) -> None:
    if store.get(RUN, 0) is not None:
        raise UserError("This store holds a swarm already. Join it, or choose another path.")
    if store.keys("members") or "snapshots/0/index" in store.keys("snapshots"):
        raise UserError(
            "This store holds the remains of a swarm, but no run.json. Delete its members/ and "
            "snapshots/, or choose another path."
        )


def found(
    store: Store,
    key: Key,
    shared: Shared,
    settings: Settings,
    *,
    over: Literal["senders", "replicas"] = "senders",
    rounds: int | None = None,
    round_tokens: int | None = None,
    config: dict[str, Any] | None = None,
    id: str | None = None,
) -> Charter:
    """Snapshot 0, the founder's own admission, and last run.json, which makes it a swarm."""
    require_empty(store)
    probe(store)
    id, state = id or secrets.token_hex(32), records.root(shared.hashes())
    run = Run(id, settings, over, rounds, round_tokens, shared.model, state, config or {})
    members = Members(id, 1, {key.public: Member("founder", slot=0, seals=True)})
    objects = {"members/1": records.sign(members, key), RUN: records.sign(run, key)}
    genesis = Position(0, state, id, 0, {})
    if not (
        snapshots.write(store, genesis, 0, shared.hashes(), shared.freeze())
        and all(store.create(name, data) == data for name, data in objects.items())
    ):
        raise UserError("Another swarm is being created in this store. Choose another path.")
    return Charter(store)
