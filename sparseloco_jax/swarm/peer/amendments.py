"""Changing a running swarm: amending its settings, and taking it back to a milestone."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from sparseloco_jax import settings as config_settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.settings import flatten, nested
from sparseloco_jax.swarm.peer.founder import Location, as_config, open_as_founder
from sparseloco_jax.swarm.protocol.amending import Revise
from sparseloco_jax.swarm.protocol.rules import Period, pace_of
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.store import steering
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import build_method, unused, with_defaults
from sparseloco_jax.training.schedule import continuing
from sparseloco_jax.transforms import arguments

AMENDABLE = (
    "steps",
    "sync_every",
    "inner.learning_rate",
    "inner.schedule",
    "inner.warmup_steps",
    "inner.decay_steps",
    "inner.final_fraction",
    "outer.learning_rate",
    "compress.k",
    "data.weights",
)
"""Of the trainer's settings. The others shape what peers hold, or say what the data is."""
_CHUNK = 4096
"""Of the default compressor."""


def _trainer(period: Period, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A trainer's config with these changes, if peers could train by it."""
    old = with_defaults(Config.from_stored(period.config["trainer"]))
    changes = dict(changes)
    weights = None
    if isinstance(changes.get("data"), Mapping) and "weights" in changes["data"]:
        changes["data"] = dict(changes["data"])
        weights = changes["data"].pop("weights")
    new = with_defaults(config_settings.updated(old, changes))
    before = dict(flatten(old))
    changed = [name for name, value in flatten(new) if value != before[name]]
    if fixed := [name for name in changed if name not in AMENDABLE]:
        raise UserError(
            f"{fixed[0]} cannot be amended. These can: {', '.join(AMENDABLE)}, and the founder's "
            "rules."
        )
    if idle := [name for name in unused(new) if name in changed]:
        raise UserError(
            f"{idle[0]} has no effect on {new.method} with the schedule {new.inner.schedule}."
        )
    if weights is not None:
        if len(weights) != len(old.data.weights):
            raise UserError(
                f"The swarm mixes {len(old.data.weights) or 'no'} corpora, so data.weights cannot "
                f"have {len(weights)} numbers."
            )
        data = old.data.reweighted(period.progress, tuple(map(float, weights)))
        new = dataclasses.replace(new, data=data)
    new = continuing(new, old, period.progress)
    # With stand-ins for the model and the optimizer, which may be code that the user has not named.
    inner = dataclasses.replace(new.inner, optimizer="adamw")
    build_method(dataclasses.replace(new, model=Config().model, inner=inner))
    values = nested((name, value) for name, value in flatten(new) if value != before[name])
    return period.config | {"trainer": _merged(period.config["trainer"], as_config(values))}


def _merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    tables = (n for n in new if isinstance(old.get(n), Mapping) and isinstance(new[n], Mapping))
    return {**old, **new, **{name: _merged(old[name], new[name]) for name in tables}}


def _revise(
    period: Period,
    *,
    settings: Settings | Mapping[str, Any] | None,
    rounds: int | None,
    config: Mapping[str, Any],
    chains: Mapping[str, Any],
) -> Period:
    if not isinstance(settings, Settings):
        settings = config_settings.updated(period.settings, settings or {})
    period = period._replace(settings=settings)
    if pace_of(period.config):
        if rounds is not None:
            raise UserError("This swarm runs the trainer, whose length is given in steps.")
        names = {"k": "compress.k", "outer_learning_rate": "outer.learning_rate"}
        changes = _merged(config, nested((names[name], value) for name, value in chains.items()))
        return period._replace(config=_trainer(period, changes))
    new = _merged(period.config, as_config({**config, **chains}))
    if new.get("k") != period.config.get("k"):
        arguments.check_integer("k", new["k"], 1, _CHUNK)
    rate = new.get("outer_learning_rate")
    if rate != period.config.get("outer_learning_rate") and not (
        isinstance(rate, int | float) and rate > 0
    ):
        raise UserError(f"outer_learning_rate must be a number above 0, not {rate!r}.")
    return period._replace(config=new, rounds=rounds or period.rounds)


def revision(
    settings: Settings | Mapping[str, Any] | None = None,
    rounds: int | None = None,
    k: int | None = None,
    outer_learning_rate: float | None = None,
    config: Mapping[str, Any] | None = None,
) -> Revise:
    """The changes that `amend` is asked for, to be made to whatever holds by then."""
    if rounds is not None:
        arguments.check_integer("rounds", rounds, 1, 10**9)
    given = {"k": k, "outer_learning_rate": outer_learning_rate}
    chains = {name: value for name, value in given.items() if value is not None}
    return functools.partial(
        _revise, settings=settings, rounds=rounds, config=config or {}, chains=chains
    )


def amend(
    store: Location,
    *,
    key: Location | None = None,
    settings: Settings | Mapping[str, Any] | None = None,
    rounds: int | None = None,
    k: int | None = None,
    outer_learning_rate: float | None = None,
    config: Mapping[str, Any] | None = None,
) -> int:
    """Changes a swarm, even one that has finished. Returns the first round under the new terms.

    What is not given stays as it is. A lower quorum holds at once.

    Args:
      store: the swarm.
      key: the founder's key file.
      settings: all the rules, or a dict of those that change.
      rounds: the round at which the swarm ends.
      k: entries kept in each chunk. It is `config["k"]`, which the default compressor reads.
      outer_learning_rate: likewise, for the default outer optimizer.
      config: changes to `Exchange.config`; for the trainer, such as `{"steps": 2000}`.
    """
    revise = revision(settings, rounds, k, outer_learning_rate, config)
    return steering.amend(*open_as_founder(store, key), revise).start


def rollback(store: Location, round: int, *, key: Location | None = None, **changes: Any) -> int:
    """Goes on from the milestone of `round`, and returns the number of the round that does so.

    The members and the settings stay, but for `changes`, which are those of `amend`. The swarm's
    end moves, so that it has as much left to do as it had at the milestone.
    """
    arguments.check_integer("round", round, 0)
    revise = revision(**changes)
    return steering.amend(*open_as_founder(store, key), revise, back_to=round).start
