"""Writing the founder's amendments and rollbacks, in a race with the peers that seal."""

import itertools

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import amending, records
from sparseloco_jax.swarm.protocol.amending import Revise
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.records import Amendment, Rollback, Unreadable
from sparseloco_jax.swarm.protocol.verdicts import Damaged
from sparseloco_jax.swarm.store import frontier, snapshots
from sparseloco_jax.swarm.store.charter import Charter


def amend(charter: Charter, key: Key, revise: Revise, *, back_to: int | None = None) -> Amendment:
    """Changes the swarm's terms, and with `back_to` its state. One write decides it."""
    round, milestone = None, None
    while True:
        charter.require_founder(key)
        if back_to is not None and milestone is None:
            milestone = _whole_milestone(charter, back_to)
        found = frontier.open_round(charter, round)
        round, rollback = found.round, _rollback(charter, milestone) if milestone else None
        number, history = charter.amendments.free_number(), charter.history
        if history.before(round) != history or history.skips(round):
            round = history.amendments[-1].round  # Another command of the founder's is ahead.
            continue
        first = max((a.attempt + 1 for a in history.amendments if a.round == round), default=0)
        attempt = next(n for n in itertools.count(first) if n not in found.listing.attempts)
        amendment = amending.draft(history, number, round, attempt, revise, rollback)
        data = records.sign(amendment, key)
        if len(data) > records.LARGEST:
            raise UserError(f"The config is too large: a record holds {records.LARGEST} bytes.")
        charter.shut_out_earlier_releases(key)
        if (
            charter.store.create(records.manifest_key(round, attempt), data, records.LARGEST)
            == data
        ):
            charter.amendments.extend(amendment, data)
            return amendment


def _whole_milestone(charter: Charter, round: int) -> records.Snapshot:
    """Every peer will have to load it, so all of it is checked first."""
    charter.amendments.refresh()
    kept = snapshots.milestones(charter)
    if round not in kept:
        advice = (
            f"Its milestones are: {snapshots.in_words(kept)}."
            if kept
            else "It has none. `amend` with --milestone-every N keeps later ones."
        )
        if charter.history.is_milestone(round):
            advice += " A peer uploads this one after it has seen that round sealed."
        raise UserError(f"Round {round} is not a milestone of this swarm. {advice}")
    try:
        snapshot = snapshots.vouched_for(charter, round)
        snapshots.check(charter.store, snapshot)
    except Unreadable as error:
        raise Damaged(error.keys, "Restore it from a backup, or choose another round.") from None
    return snapshot


def _rollback(charter: Charter, milestone: records.Snapshot) -> Rollback:
    position = milestone.position
    newest = next(snapshots.trusted(charter), milestone).position.round
    members = charter.refresh().version
    return Rollback(
        position.round, position.state, position.tokens, members, newest, position.deals
    )
