"""Drafting an amendment: where it starts, what it may change, and how it reads."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol.records import Amendment, Rollback
from sparseloco_jax.swarm.protocol.rules import History, Period, pace_of

Revise = Callable[[Period], Period]
"""Changes the settings, the config or, for a loop of the founder's own, the rounds."""


def draft(
    history: History,
    number: int,
    round: int,
    attempt: int,
    revise: Revise,
    rollback: Rollback | None = None,
) -> Amendment:
    """The amendment that would take this attempt of the open round."""
    fragments, finished = history.fragments, history.rules(round).finished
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
    new = _with_length(old, new, fragments)
    if rollback and new.rounds == start:
        raise UserError(
            f"The swarm would have nothing left to do after round {rollback.round}. Make it "
            "longer in the same command."
        )
    return Amendment(
        run=history.terms.id,
        number=number,
        previous=history.pin or history.terms.id,
        round=round,
        attempt=attempt,
        start=start,
        progress=new.progress,
        settings=dataclasses.asdict(new.settings),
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
