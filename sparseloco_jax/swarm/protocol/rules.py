"""The rules of each round: the founder's terms, as amended by the log up to that round."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import msgspec

from sparseloco_jax.swarm.protocol.records import Amendment, Portion, Terms
from sparseloco_jax.swarm.protocol.settings import Settings

NEVER = 2**53
"""Beyond any round or attempt."""


class Rules(NamedTuple):
    """Of one round."""

    round: int
    settings: Settings
    config: dict[str, Any]
    """The trainer's, under "trainer", or that of the founder's own loop."""
    rounds: int | None
    """Where the swarm ends."""
    round_tokens: int | None
    """Of a full payload in this round: those since its fragment's last sync."""
    fragments: int
    fragment: int
    steps: tuple[int, int] | None
    """In a trainer's swarm, the steps [first, end) that are taken before this round's send."""
    rolled_back: int
    """The first round after the latest rollback, or 0."""
    portions: tuple[Portion, ...] = ()
    round_rows: int = 0
    """About as many as a peer reads in this round, of all corpora."""

    @property
    def finished(self) -> bool:
        return self.rounds is not None and self.round >= self.rounds

    @property
    def stride(self) -> float:
        return outer_setting(self.config, "stride")

    @property
    def keep(self) -> int:
        return outer_setting(self.config, "keep")


def outer_setting(config: dict[str, Any], name: str) -> Any:
    """Such as the stride, of the trainer or of the founder's own loop. 0 if there is none."""
    match config:
        case {"trainer": {"method": "sparseloco", "outer": dict(outer)}}:
            value = outer.get(name)
        case _:
            value = config.get(f"outer_{name}")
    return value if isinstance(value, int | float) else 0


class Pace(msgspec.Struct):
    """What the protocol reads of the trainer's settings."""

    steps: Annotated[int, msgspec.Meta(ge=1)]
    sync_every: Annotated[int, msgspec.Meta(ge=1)]

    def rounds_from(self, step: int, fragments: int) -> int:
        """Fragments need a last cycle with no steps, in which each sends what it has left."""
        return (-((step - self.steps) // self.sync_every) + (fragments > 1)) * fragments


def pace_of(config: dict[str, Any]) -> Pace | None:
    try:
        return msgspec.convert(config.get("trainer"), Pace)
    except msgspec.ValidationError:
        return None


class Period(NamedTuple):
    """The rounds from the founding, or from an amendment, until the next amendment."""

    start: int
    progress: int
    settings: Settings
    config: dict[str, Any]
    rounds: int | None
    round_tokens: int | None
    """Of a whole cycle."""


class History(NamedTuple):
    """A swarm's terms and amendments, from which the rules of any round follow."""

    terms: Terms
    amendments: Sequence[Amendment] = ()

    def before(self, round: int, attempt: int = NEVER) -> "History":
        """With only the amendments that were made before this attempt at a manifest."""
        made = [a for a in self.amendments if (a.round, a.attempt) < (round, attempt)]
        return History(self.terms, made)

    @property
    def pin(self) -> str | None:
        """Names them all, since each names the entry before it."""
        return self.amendments[-1].hash if self.amendments else None

    def took(self, round: int, attempt: int) -> bool:
        """Whether an amendment is in the place of this attempt."""
        return any((a.round, a.attempt) == (round, attempt) for a in self.amendments)

    def period(self, round: int) -> Period:
        for a in reversed(self.amendments):
            if a.start <= round:
                return Period(a.start, a.progress, a.settings, a.config, a.rounds, a.round_tokens)
        terms = self.terms
        return Period(0, 0, terms.settings, terms.config, terms.rounds, terms.round_tokens)

    def progress(self, round: int) -> int:
        """The steps that lead to the start of a round; in a loop of one's own, the rounds."""
        return self._progress(self.period(round), round)

    def _progress(self, period: Period, round: int) -> int:
        if (pace := pace_of(period.config)) is None:
            return period.progress + round - period.start
        steps = -((period.start - round) * pace.sync_every // self.terms.fragments)
        return min(period.progress + steps, pace.steps)

    def rollback(self, round: int = NEVER) -> Amendment | None:
        """The latest one that starts no later than this round."""
        return next((a for a in reversed(self.amendments) if a.rollback and a.start <= round), None)

    def skips(self, round: int) -> bool:
        """Whether a rollback has ended this round, so that it has no manifest."""
        return any(a.rollback and a.round <= round < a.start for a in self.amendments)

    def is_milestone(self, round: int) -> bool:
        """Whether a snapshot of this round is kept for good."""
        rollbacks = (a.rollback for a in self.amendments if a.rollback)
        spared = (kept for rollback in rollbacks for kept in (rollback.round, rollback.spares))
        return self.period(round).settings.keeps(round) or round in spared

    def spares(self, round: int) -> bool:
        """Whether this round's payloads lead to a state that a rollback left, and so are kept."""
        return any(a.rollback and a.rollback.spares <= round < a.start for a in self.amendments)

    def rules(self, round: int) -> Rules:
        period, fragments, made = (
            self.period(round),
            self.terms.fragments,
            self.before(round).amendments,
        )
        settings, rounds, tokens = period.settings, period.rounds, period.round_tokens
        if made and made[-1].start > round:
            # A lower quorum holds at once, or a swarm that is stuck would never reach it.
            quorum = min(settings.quorum, *(a.settings.quorum for a in made if a.start > round))
            settings, rounds = dataclasses.replace(settings, quorum=quorum), made[-1].rounds
        rollback, steps = self.rollback(round), None
        rolled_back = rollback.start if rollback else 0
        if pace := pace_of(period.config):
            steps = self._progress(period, round), self._progress(period, round + 1)
            if fragments > 1 and tokens:
                synced = self.progress(max(round + 1 - fragments, rolled_back))
                tokens = tokens // pace.sync_every * (steps[1] - synced)
        terms, fragment, config = self.terms, round % fragments, period.config
        portions = terms.portions
        longer = max((period.round_tokens or 1) // (terms.round_tokens or 1), 1)
        data = portions, longer * sum(portion.rows for portion in portions)
        return Rules(
            round, settings, config, rounds, tokens, fragments, fragment, steps, rolled_back, *data
        )
