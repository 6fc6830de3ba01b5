"""Any optax optimizer, named as `package.module:function`."""

import functools
import inspect
from typing import Any

import optax

from sparseloco_jax import named_code
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.config import InnerConfig


def parameters(config: InnerConfig) -> list[str]:
    return list(inspect.signature(named_code.load(config.optimizer, "inner.optimizer")).parameters)


def optimizer(config: InnerConfig, mask: Any, rate: optax.Schedule) -> optax.GradientTransformation:
    """`function(rate)`, with the weight decay and its mask if it has such parameters.

    It is imported on first use, which reading a model's weights never comes to.
    """

    @functools.cache
    def made() -> optax.GradientTransformation:
        function, known = named_code.load(config.optimizer, "inner.optimizer"), parameters(config)
        offered = {"weight_decay": config.weight_decay, "mask": mask, "weight_decay_mask": mask}
        result = function(rate, **{name: offered[name] for name in offered if name in known})
        if not isinstance(result, optax.GradientTransformation):
            raise UserError(f"{config.optimizer} must return an optax transformation.")
        return result

    return optax.GradientTransformation(
        lambda params: made().init(params), lambda *args: made().update(*args)
    )
