"""Each method as chains of the public parts."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import sparseloco_jax as sl
from sparseloco_jax.compress.aggregate import Over
from sparseloco_jax.compress.payload import is_compressed
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.config import Config


class Method(NamedTuple):
    """A round is: `inner` at each step, `sender`, an exchange and average, `receiver`."""

    inner: optax.GradientTransformation
    """Private to a replica; sees whole leaves."""
    sender: optax.GradientTransformation
    """Private to a replica; sees shards. Turns a pseudo-gradient into what is sent."""
    over: Over
    receiver: optax.GradientTransformation
    """The same on all replicas. Turns the average into the anchor's update."""
    every_step: bool = False
    """Exchange the output of `inner` at every step, rather than apply it."""

    def payloads(self, params: Any) -> Any:
        """The shapes of what one replica sends in one exchange."""
        return jax.eval_shape(lambda p: self.sender.update(p, self.sender.init(p), p)[0], params)

    def selected(self, params: Any) -> int:
        """How many coordinates a replica chooses for itself; 0 if it does not choose."""
        leaves = jax.tree.leaves(self.payloads(params), is_leaf=is_compressed)
        formats = [leaf.format for leaf in leaves if is_compressed(leaf)]
        chosen = [f for f in formats if (f.indices, f.basis) == ("explicit", "plain")]
        return sum(region.chunks * region.keep for f in chosen for region in f.regions)


class Rates(NamedTuple):
    """The learning rates. Unlike a config, they may be traced, so that a sweep compiles once."""

    inner: Any
    outer: Any

    @classmethod
    def of(cls, config: Config) -> "Rates":
        return cls(config.inner.learning_rate, with_defaults(config).outer.learning_rate)


_DEFAULTS: dict[str, dict[str, Any]] = {
    "sparseloco": {"k": 128, "bits": 2, "decay": 0.95, "learning_rate": 1.0, "momentum": 0.0},
    "diloco": {"bits": 32, "learning_rate": 0.6, "momentum": 0.9},
    "demo": {"k": 32, "bits": 32, "decay": 0.999},
    "ddp": {},
}


def with_defaults(config: Config) -> Config:
    """The config, with the defaults of its method filled in."""

    def fill(section: Any) -> Any:
        unset = {
            k: v for k, v in _DEFAULTS[config.method].items() if getattr(section, k, 0) is None
        }
        return dataclasses.replace(section, **unset)

    return dataclasses.replace(config, compress=fill(config.compress), outer=fill(config.outer))


def schedule(config: Config, peak: Any = None) -> optax.Schedule:
    """The inner learning rate. A run that is shorter than its warm-up never reaches the peak."""
    inner = config.inner
    decay_steps = max(config.steps - inner.warmup_steps, 1)
    peak = inner.learning_rate if peak is None else peak
    decay = optax.cosine_decay_schedule(peak, decay_steps, inner.final_fraction)

    def rate(step: Any) -> Any:
        warm = jnp.minimum((step + 1) / max(inner.warmup_steps, 1), 1)
        return warm * decay(jnp.maximum(step + 1 - inner.warmup_steps, 0))

    return rate


def _decayed(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: not path[-1].key.endswith("_norm"), params)


def _muon_axes(params: Any) -> Any:
    def axes(leaf: jax.Array) -> Any:
        return optax.contrib.MuonDimensionNumbers(1, 2) if leaf.ndim == 3 else None

    return jax.tree.map(axes, params)


def _clip(config: Config) -> optax.GradientTransformation:
    norm = config.inner.clip_norm
    return optax.clip_by_global_norm(norm) if norm else optax.identity()


def _optimizer(config: Config, rate: optax.Schedule) -> optax.GradientTransformation:
    inner = config.inner
    direction = optax.scale_by_adam(inner.b1, inner.b2)
    if inner.optimizer == "muon":
        direction = optax.contrib.muon(
            -1.0,  # Only the direction: decay and rate follow, as for AdamW.
            adam_b1=inner.b1,
            adam_b2=inner.b2,
            muon_weight_dimension_numbers=_muon_axes,
            consistent_rms=0.2,
        )
    return optax.chain(_clip(config), direction, _descent(config, rate))


def _descent(config: Config, rate: optax.Schedule) -> optax.GradientTransformation:
    decay = optax.add_decayed_weights(config.inner.weight_decay, _decayed)
    return optax.chain(decay, optax.scale_by_learning_rate(rate))


def _coder(compress: Any) -> optax.GradientTransformation:
    if compress.bits == 32:
        return optax.identity()
    return sl.quantize(compress.bits, compress.scheme)


def _sparse(config: Config) -> optax.GradientTransformation:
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
    return sl.error_feedback(optax.chain(select, _coder(compress)), compress.decay)


def build_method(config: Config, rates: Rates | None = None) -> Method:
    config, rates = with_defaults(config), rates or Rates.of(config)
    outer, rate = config.outer, schedule(config, rates.inner)
    if config.method == "ddp":
        return Method(
            optax.identity(), optax.identity(), outer.over, _optimizer(config, rate), True
        )
    if config.method == "demo":
        scaled = optax.chain(_clip(config), optax.scale_by_schedule(rate))
        signed = optax.chain(optax.scale_by_sign(), _descent(config, rate))
        return Method(scaled, _sparse(config), outer.over, signed, True)

    sender = _sparse(config) if config.method == "sparseloco" else _coder(config.compress)
    receiver = optax.sgd(rates.outer)
    if outer.momentum and outer.local_momentum:
        sender = optax.chain(optax.trace(outer.momentum, nesterov=True), sender)
    elif outer.momentum:
        receiver = optax.sgd(rates.outer, outer.momentum, nesterov=True)
    return Method(_optimizer(config, rate), sender, outer.over, receiver)


def count(tree: Any) -> int:
    """The numbers in a tree of arrays or shapes."""
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))
