"""Rounds over an object store, among peers that come, go and cannot all be trusted."""

from sparseloco_jax.errors import require

for _package in ("constriction", "cryptography", "msgspec", "obstore"):
    require(_package, "swarm")

from sparseloco_jax.swarm.exchange import Exchange  # noqa: E402
from sparseloco_jax.swarm.founder import (  # noqa: E402
    accept,
    admit,
    amend,
    create,
    hand_over,
    keygen,
    members,
    ratings,
    revoke,
    rollback,
    upgrade,
)
from sparseloco_jax.swarm.protocol.settings import Settings  # noqa: E402

__all__ = [
    "Exchange",
    "Settings",
    "accept",
    "admit",
    "amend",
    "create",
    "hand_over",
    "keygen",
    "members",
    "ratings",
    "revoke",
    "rollback",
    "upgrade",
]
