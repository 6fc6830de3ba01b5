"""Each method as chains of the public parts."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import optax

import sparseloco_jax as sl
from sparseloco_jax import named_code, settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.training import optimizers
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.schedule import decay_start, schedule
from sparseloco_jax.transforms import rule
from sparseloco_jax.transforms.method import Method


class Rates(NamedTuple):
    """The settings that a sweep varies. They may be traced, so that it compiles once."""

    inner: Any
    outer: Any
    decay: Any
    step_ahead: Any
    stride: Any
    warmup: Any

    @classmethod
    def of(cls, config: Config) -> "Rates":
        config = with_defaults(config)
        inner, outer, compress = config.inner, config.outer, config.compress
        others = compress.decay, outer.step_ahead, outer.stride, outer.warmup_rounds
        return cls(inner.learning_rate, outer.learning_rate, *others)


_DEFAULTS: dict[str, dict[str, Any]] = {
    "sparseloco": {"k": 128, "bits": 2, "learning_rate": 1.0, "momentum": 0.0}
    | rule.PUBLISHED._asdict(),
    "diloco": {"bits": 32, "learning_rate": 0.6, "momentum": 0.9},
    "demo": {"k": 32, "bits": 32, "decay": 0.999},
    "ddp": {},
}


_UNUSED = {
    "sparseloco": (),
    "diloco": (
        "compress.selection",
        "compress.k",
        "compress.chunk",
        "compress.decay",
        "outer.step",
        "outer.stride",
        "outer.keep",
    ),
    "demo": (
        "fragments",
        "outer.learning",
        "outer.momentum",
        "outer.step",
        "outer.stride",
        "outer.keep",
        "outer.warmup",
        "outer.local",
        "inner.optimizer",
        "inner.b",
    ),
    "ddp": ("fragments", "compress.", "outer."),
}


def unused(config: Config) -> list[str]:
    """The settings that were given, and that the run has no use for."""
    defaults, idle = dict(settings.flatten(Config())), list(_UNUSED[config.method])

    def is_given(name: str, value: Any) -> bool:
        if name.startswith("inner."):  # Another optimizer has other defaults.
            return value != defaults[name] or config.sources.get(name) == "flag"
        return bool(value) and value != defaults[name]

    given = [name for name, value in settings.flatten(config) if is_given(name, value)]
    if named_code.is_name(config.inner.optimizer) and config.method != "demo":
        idle += ["inner.b1", "inner.b2"]
        asked = "inner.weight_decay" in given and config.inner.weight_decay
        if asked and "weight_decay" not in optimizers.named.parameters(config.inner):
            idle.append("inner.weight_decay")
    if not config.lora.rank:
        idle.append("lora.")
    if config.inner.schedule != "wsd":
        idle.append("inner.decay_steps")
    if with_defaults(config).compress.bits in (16, 32):
        idle.append("compress.scheme")
    if not with_defaults(config).outer.momentum:
        idle.append("outer.local_momentum")
    return [name for name in given if name.startswith(tuple(idle))]


def _stride(config: Config) -> float:
    """An outer step that was asked for in other terms keeps its meaning."""
    outer, compress = config.outer, config.compress
    if outer.stride is not None:
        return outer.stride
    is_paper = compress.scheme == "published" or compress.selection == "random_k"
    return 0.0 if outer.learning_rate or outer.momentum or is_paper else rule.STRIDE


def with_defaults(config: Config) -> Config:
    """The config, with the defaults of its method filled in."""
    defaults = {"step_ahead": 0.0, "stride": 0.0, "warmup_rounds": 0, "keep": 0}
    defaults |= _DEFAULTS[config.method]
    if config.method == "sparseloco" and (stride := _stride(config)):
        density = (config.compress.k or defaults["k"]) / config.compress.chunk_size
        warmup = rule.warmup_rounds(config.sync_every, config.rounds)
        defaults |= {"stride": stride, "warmup_rounds": warmup}
        if config.compress.decay != 0:  # Which means that the buffer is of no use.
            defaults |= rule.feedback(config.sync_every, density)._asdict()

    def fill(section: Any) -> Any:
        unset = {k: v for k, v in defaults.items() if getattr(section, k, 0) is None}
        return dataclasses.replace(section, **unset)

    inner, outer = config.inner, fill(config.outer)
    if inner.schedule == "wsd" and inner.decay_steps is None:
        inner = dataclasses.replace(inner, decay_steps=max(config.steps - decay_start(config), 0))
    return dataclasses.replace(config, inner=inner, compress=fill(config.compress), outer=outer)


def _coder(compress: Any) -> optax.GradientTransformation:
    if compress.bits == 32:
        return optax.identity()
    return sl.quantize(compress.bits, compress.scheme)


def _sparse(config: Config, decay: Any) -> optax.GradientTransformation:
    compress: Any = config.compress
    if compress.k > compress.chunk_size:
        raise UserError(
            f"compress.k ({compress.k}) must be at most compress.chunk_size "
            f"({compress.chunk_size})."
        )
    if compress.selection == "random_k":
        select = sl.random_k(compress.k, compress.chunk_size, seed=config.seed)
    elif config.method == "demo":
        select = sl.chunked_top_k(compress.k, compress.chunk_size, basis="dct")
    else:
        select = sl.chunked_top_k(compress.k, compress.chunk_size)
    return sl.error_feedback(optax.chain(select, _coder(compress)), decay)


def build_method(config: Config, rates: Rates | None = None) -> Method:
    config, rates = with_defaults(config), rates or Rates.of(config)
    outer, rate, labels = config.outer, schedule(config, rates.inner), config.trainable.labels
    optimizer = optimizers.build(config.inner, labels, rate)
    if config.method == "ddp":
        return Method(optax.identity(), optax.identity(), optimizer, outer.over, every_step=True)
    if config.method == "demo":
        scaled = optax.chain(optimizers.clip(config.inner), optax.scale_by_schedule(rate))
        signed = optax.chain(optax.scale_by_sign(), optimizers.descent(config.inner, labels, rate))
        return Method(scaled, _sparse(config, rates.decay), signed, outer.over, every_step=True)

    if config.method == "sparseloco":
        sender, step_ahead = _sparse(config, rates.decay), rates.step_ahead
    else:
        sender, step_ahead = _coder(config.compress), 0.0
    alpha = rule.warmup(rates.warmup, rates.outer) if outer.warmup_rounds else rates.outer
    receiver = optax.sgd(alpha)
    if outer.momentum and outer.local_momentum:
        sender = optax.chain(optax.trace(outer.momentum, nesterov=True), sender)
    elif outer.momentum:
        receiver = optax.sgd(alpha, outer.momentum, nesterov=True)
    method = Method(optimizer, sender, receiver, outer.over, step_ahead, config.fragments)
    if config.method == "diloco":
        return method
    return method._replace(stride=rates.stride if outer.stride else None, keep=_keep(config))


def _keep(config: Config) -> int | None:
    if not (keep := config.outer.keep):
        return None
    compress = config.compress
    if keep > compress.chunk_size:
        raise UserError(
            f"outer.keep ({keep}) must be at most compress.chunk_size ({compress.chunk_size})."
        )
    published = compress.scheme == "published" and compress.bits not in (16, 32)
    if published or compress.selection == "random_k":
        raise UserError("outer.keep works with neither random_k nor the published scheme.")
    return keep


def count(tree: Any) -> int:
    """The numbers in a tree of arrays or shapes."""
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))
