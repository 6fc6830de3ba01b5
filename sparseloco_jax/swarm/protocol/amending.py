"""An amendment: where it starts, what it may change, how it wins its place, and how it reads."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import evidence, records, walk
from sparseloco_jax.swarm.protocol.actions import Create, Steps
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.log import Log
from sparseloco_jax.swarm.protocol.records import Agreement, Amendment, Rollback, Snapshot
from sparseloco_jax.swarm.protocol.rules import History, Period, outer_setting, pace_of

Revise = Callable[[Period], Period]
"""Changes the settings, the config or, for a loop of the founder's own, the rounds."""


def require_no_rate(config: dict[str, Any], rate: float | None) -> None:
    """Before a stride is turned on with no word of the outer rate."""
    if rate != 1 and not outer_setting(config, "stride"):
        raise UserError(
            f"The swarm's outer learning rate of {rate} would multiply the stride. Give that "
            "too: 1 for the stride alone."
        )


def milestone(log: Log, round: int) -> Steps[Snapshot]:
    if round not in (kept := (yield from evidence.milestones(log))):
        advice = (
            f"Its milestones are: {evidence.in_words(kept)}."
            if kept
            else "It has none. `amend` with --milestone-every N keeps later ones."
        )
        if log.history.is_milestone(round):
            advice += " A peer uploads this one after it has seen that round sealed."
        raise UserError(f"Round {round} is not a milestone of this swarm. {advice}")
    return (yield from evidence.snapshot(log, round))


def amend(log: Log, key: Key, revise: Revise, back_to: Agreement | None) -> Steps[Amendment]:
    """One write decides it, in a race with the peers that seal. The loser drafts anew."""
    round, rollback = (yield from evidence.newest_agreement(log)).round, None
    while True:
        yield from log.require_founder(key)
        found = yield from walk.Walk(log, round).to_open_round()
        if back_to:
            spares = max((yield from evidence.newest_agreement(log)).round, back_to.round)
            state = back_to.round, back_to.state, back_to.tokens
            rollback = Rollback(*state, log.members.version, spares, back_to.deals)
        round, history = found.number, log.history
        if history.before(round) != history or history.skips(round):
            round = history.amendments[-1].round  # Another command of the founder's is ahead.
            continue
        first = max((a.attempt + 1 for a in history.amendments if a.round == round), default=0)
        attempt = next(n for n in itertools.count(first) if n not in found.listing.attempts)
        amendment = draft(history, log.head, round, attempt, revise, rollback)
        if len(data := records.sign(amendment, key)) > records.LARGEST:
            raise UserError(f"The config is too large: a record holds {records.LARGEST} bytes.")
        if (yield Create(records.manifest_key(round, attempt), data)) == data:
            yield from log.append(data)
            return amendment


def draft(
    history: History,
    previous: str,
    round: int,
    attempt: int,
    revise: Revise,
    rollback: Rollback | None = None,
) -> Amendment:
    """The amendment that would take this attempt of the open round."""
    fragments, finished = history.terms.fragments, history.rules(round).finished
    # Peers may be training for the open round already, unless the swarm has ended.
    start = round if finished and not rollback else (round // fragments + 1) * fragments
    old = history.period(start)._replace(start=start, progress=history.progress(start))
    if rollback:
        progress, rounds = history.progress(rollback.round), old.rounds
        if rounds is not None:
            rounds = start - (progress - history.progress(rounds)) // fragments * fragments
        old = old._replace(progress=progress, rounds=rounds)
    new = revise(old)
    if new == old and not rollback:
        raise UserError("That would change nothing: the swarm has those settings already.")
    if new.settings.slots != old.settings.slots:
        raise UserError(
            f"slots cannot change from {old.settings.slots}: peers would read each other's data."
        )
    if unread := [name for name in history.terms.unread if new.config.get(name)]:
        if unread == ["outer_keep"]:
            raise UserError(
                "keep needs top-k payloads with an error buffer, and this swarm's are not."
            )
        raise UserError(
            f"{unread[0]} would have no effect, as this swarm was created with a fixed chain. Only "
            "a default one, or one that is given as a function of the config, follows amendments."
        )
    new = _with_length(old, new, fragments)
    if rollback and new.rounds == start:
        raise UserError(
            f"The swarm would have nothing left to do after round {rollback.round}. Make it "
            "longer in the same command."
        )
    return Amendment(
        run=history.terms.id,
        number=len(history.amendments) + 1,
        previous=previous,
        round=round,
        attempt=attempt,
        start=start,
        progress=new.progress,
        settings=new.settings,
        config=new.config,
        rounds=new.rounds,
        round_tokens=new.round_tokens,
        rollback=rollback,
    )


def _with_length(old: Period, new: Period, fragments: int) -> Period:
    """With the end and the tokens that a trainer's settings imply."""
    before, pace = pace_of(old.config), pace_of(new.config)
    if before is None or pace is None:
        if new.rounds is not None and new.rounds < new.start:
            raise UserError(
                f"rounds must be at least {new.start}, the first round that can still be changed, "
                f"not {new.rounds}."
            )
        if (new.rounds or 0) % fragments:
            raise UserError(f"rounds ({new.rounds}) must be a multiple of fragments ({fragments}).")
        return new
    if pace.steps < new.progress:
        raise UserError(
            f"steps must be at least {new.progress}, which the swarm will have taken by round "
            f"{new.start}, not {pace.steps}."
        )
    synced = old.rounds == new.start and pace.steps == new.progress
    return new._replace(
        rounds=new.start + (0 if synced else pace.rounds_from(new.progress, fragments)),
        round_tokens=(old.round_tokens or 0) // before.sync_every * pace.sync_every or None,
    )


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def describe(history: History, amendment: Amendment) -> list[str]:
    """What an amendment changed, one phrase for each setting. They hold the founder's text."""

    def values(period: Period) -> dict[str, Any]:
        config = period.config["trainer"] if pace_of(period.config) else period.config
        rules = dataclasses.asdict(period.settings)
        return {**dict(_flat(config)), **rules, "rounds": period.rounds}

    earlier = history.before(amendment.round, amendment.attempt)
    old = values(earlier.period(amendment.start))
    new = values(History(history.terms, [amendment]).period(amendment.start))
    changes = [
        f"{name} {old.get(name)!s:.80} → {new.get(name)!s:.80}"
        for name in {**new, **old}
        if old.get(name) != new.get(name) and name != "inner.earlier_decays"
    ]
    return (
        [f"back to round {amendment.rollback.round}", *changes] if amendment.rollback else changes
    )
