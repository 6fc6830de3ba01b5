"""What an amendment may change of the trainer's settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from sparseloco_jax import settings as config_settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.settings import flatten, nested
from sparseloco_jax.swarm.protocol.amending import require_no_rate
from sparseloco_jax.swarm.protocol.rules import Period
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import build_method, unused, with_defaults
from sparseloco_jax.training.schedule import continuing

AMENDABLE = (
    "steps",
    "sync_every",
    "inner.learning_rate",
    "inner.schedule",
    "inner.warmup_steps",
    "inner.decay_steps",
    "inner.final_fraction",
    "outer.learning_rate",
    "outer.stride",
    "outer.keep",
    "compress.k",
    "data.weights",
)
"""Of the trainer's settings. The others shape what peers hold, or say what the data is."""


def amended(period: Period, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that these changes lead to, if peers could train by them."""
    old = with_defaults(Config.from_stored(period.config["trainer"]))
    changes = dict(changes)
    weights = None
    outer = changes["outer"] if isinstance(changes.get("outer"), Mapping) else {}
    if "learning_rate" in outer:
        changes["outer"] = {"stride": 0.0, **outer}  # As at the founding.
    elif outer.get("stride") and old.method == "sparseloco":
        require_no_rate(period.config, old.outer.learning_rate)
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
    plain = Config()
    build_method(
        dataclasses.replace(new, model=plain.model, lora=plain.lora, freeze=(), inner=inner)
    )
    return nested((name, value) for name, value in flatten(new) if value != before[name])
