"""Writing a new swarm into an empty store."""

import functools
import secrets
import uuid
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import UNSET

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.records import Agreement, Member, Members, Portion, Terms
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.protocol.shared_state import SharedState
from sparseloco_jax.swarm.store import snapshots
from sparseloco_jax.swarm.store.charter import RUN, Charter
from sparseloco_jax.swarm.store.clock import TRANSFERS
from sparseloco_jax.swarm.store.crew import Crew
from sparseloco_jax.swarm.store.depot import Depot
from sparseloco_jax.swarm.store.depots import Depots
from sparseloco_jax.swarm.store.logs import COPIES
from sparseloco_jax.swarm.store.retries import Store


def require_empty(store: Store) -> None:
    if store.get(RUN, 0) is not None:
        raise UserError("This store holds a swarm already. Join it, or choose another path.")
    # Pruning would take them for its own.
    remains = store.keys("members") + store.keys(f"{COPIES}members")
    remains += store.keys("amendments") + store.keys("founders")
    remains += [key for key in store.keys("snapshots") if snapshots.is_index(key)]
    remains += [key for key in store.keys("rounds") if "/manifest." in key]
    if remains:
        raise UserError(
            f"This store holds no run.json, but {remains[0]} looks like the remains of a swarm. "
            "If it is, delete its members/, amendments/, founders/, copies/, rounds/ and "
            "snapshots/, or choose another."
        )


def probe(store: Store) -> None:
    """Refuses a store that does not pick exactly one winner among writers of one key."""
    for _ in range(3):
        key = f"probes/{uuid.uuid4().hex}"

        def race(number: int, key: str = key) -> bytes:
            return store.create(key, bytes([number]))

        seen = {*store.clock.parallel(race, range(TRANSFERS)), store.get(key, 1)}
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
    key: Key,
    shared: SharedState,
    settings: Settings,
    *,
    over: Literal["senders", "replicas"] = "senders",
    rounds: int | None = None,
    round_tokens: int | None = None,
    fragments: int = 1,
    portions: tuple[Portion, ...] = (Portion(),),
    config: dict[str, Any] | None = None,
    files: Mapping[str, bytes] | None = None,
    id: str | None = None,
    crew: Crew | None = None,
) -> Charter:
    """Snapshot 0, the founder's own admission, and last run.json, which makes it a swarm."""
    require_empty(store)
    probe(store)
    depots = Depots(Depot(store, shared, {}), crew)
    id, state = id or secrets.token_hex(32), records.root(depots.hashes())
    hashes = {name: records.sha256(data) for name, data in (files or {}).items()}
    config = (config or {}) | ({"files": hashes} if hashes else {})
    later: Any = fragments if fragments > 1 else UNSET, 2 if shared.in_place else UNSET, portions
    terms = Terms(id, settings, over, rounds, round_tokens, shared.model, state, config, *later)
    members = Members(id, 1, {key.public: Member("founder", slot=0, seals=True)})
    objects = dict.fromkeys(["members/1", f"{COPIES}members/1"], records.sign(members, key))
    objects |= {records.file_key(records.sha256(data)): data for data in (files or {}).values()}
    objects[RUN] = records.sign(terms, key)
    genesis = Agreement(0, state, id, 0, {})
    if not (
        snapshots.write(store, genesis, 0, depots.hashes(), depots.freeze())
        and all(store.create(name, data) == data for name, data in objects.items())
    ):
        raise UserError("Another swarm is being created in this store. Choose another path.")
    return Charter(store)
