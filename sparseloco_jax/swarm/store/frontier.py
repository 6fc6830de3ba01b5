"""Finding the open round without the model, and so without reading a payload."""

from sparseloco_jax.swarm.protocol.verdicts import Damaged
from sparseloco_jax.swarm.store import evidence, snapshots
from sparseloco_jax.swarm.store.charter import Charter


def open_round(charter: Charter, known: int | None = None) -> evidence.Attempts:
    """The first round that has no manifest. The search starts at `known`, or at a snapshot."""
    charter.amendments.refresh()
    round = known or next((s.position.round for s in snapshots.trusted(charter)), 0)
    while True:
        rollback = charter.history.rollback()
        found = evidence.attempts(charter, round := max(round, rollback.start if rollback else 0))
        if not found.manifests and not charter.history.skips(round):
            lost = evidence.suspects_loss(charter, round, unreadable=bool(found.unreadable))
            if lost or found.unreadable:  # It may have been sealed meanwhile, or read badly.
                charter.amendments.refresh()
                found = evidence.attempts(charter, round)
            if not found.manifests and charter.history.rollback() == rollback:
                if lost:
                    raise Damaged(found.lost)
                return found
        round += 1
