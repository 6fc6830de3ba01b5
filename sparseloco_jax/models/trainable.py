"""Where a model's weights are split into those that are trained and those that are frozen.

The trained ones are all that an optimizer, a payload, a checkpoint or a swarm ever sees.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sparseloco_jax.errors import UserError
from sparseloco_jax.models import patterns, sharding
from sparseloco_jax.models.blocks import linear_attention
from sparseloco_jax.models.blocks.projection import Adapted
from sparseloco_jax.models.build import build
from sparseloco_jax.models.config import BLOCKS, LoraConfig, ModelConfig
from sparseloco_jax.models.decoder import Decoder
from sparseloco_jax.models.interface import Batch, Label, Model, Params
from sparseloco_jax.models.objective import decoder_loss
from sparseloco_jax.models.sharding import Ways, resting

Layers = Mapping[str, list[Any]]
"""Some leaves by name, each with some of its layers, or with [None] if it is no stack of them."""
Loss = tuple[jax.Array, Mapping[str, jax.Array]]
_ATTENTION, _FEED_FORWARD = ("query", "key", "value", "output"), ("gate", "up", "down")


def _named(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}
    if len(named) < len(leaves):
        raise UserError("Two parameters have one name once their keys are joined by '.'.")
    return named


def stack_and_leaf(adapted: str) -> tuple[str, str]:
    """Where the matrix is that has this name in an `Adapter`."""
    stack, _, leaf = adapted.rpartition(".")
    return stack or BLOCKS, leaf


def _rows(stack: list[Any], layers: list[Any]) -> np.ndarray:
    """Where these layers are in a stack."""
    return np.array([stack.index(layer) for layer in layers])


def _size(tree: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def on_mesh(mesh: Mesh, specs: Any) -> Any:
    """The sharding of each spec."""
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


class Trainable:
    """What a run trains of the model `whole`: here all of it.

    Its members are those of a `Model` of the trained weights, whose loss also takes the frozen.
    """

    frozen_shapes: Params = None
    rejoined = 0
    """The entries of the stacks that a step puts together from trained and frozen layers."""

    def __init__(self, whole: Model) -> None:
        self.whole, self.vocab_size = whole, whole.vocab_size
        self.activation_bytes = whole.activation_bytes
        self.shapes = jax.eval_shape(self.trained_of, whole.shapes, 0)

    def trained_of(self, params: Params, seed: Any) -> Params:
        """The first trained weights, of a whole model that begins as `params`."""
        return params

    def frozen_of(self, params: Params) -> Params:
        return None

    def merged(self, trained: Params, frozen: Params) -> Params:
        """The parameters of `whole`."""
        return trained

    def loss(self, trained: Params, batch: Batch, frozen: Params = None) -> Loss:
        return self.whole.loss(self.merged(trained, frozen), batch)

    @property
    def labels(self) -> Any:
        return self.whole.labels

    def specs(self, ways: Ways) -> Any:
        return resting(self.whole.specs, ways)

    def frozen_specs(self, ways: Ways) -> Any:
        """They are the same in every step, so each place on the axis "data" keeps a copy."""
        return None

    def flops_per_token(self, length: int) -> float:
        """A third of a weight's operations make its gradient, which a frozen one has none of."""
        flops, idle = self.whole.flops_per_token, _size(self.frozen_shapes)
        return flops(length) - (idle and flops(1) / 3 * idle / _size(self.whole.shapes))


class Unfrozen(Trainable):
    """Some leaves, and some layers of the stacks. Both parts are arrays by their leaves' names."""

    def __init__(self, whole: Model, every: Layers, trained: Layers) -> None:
        self._every, self._trained = every, trained
        self._frozen = _without(every, {(n, i) for n in trained for i in trained[n]})
        super().__init__(whole)
        self.frozen_shapes = jax.eval_shape(self.frozen_of, whole.shapes)
        shapes = _named(whole.shapes)
        self.rejoined = _size([shapes[name] for name in trained if name in self._frozen])

    def _take(self, params: Params, some: Layers) -> Params:
        leaves, every = _named(params), self._every
        return {
            name: leaves[name]
            if layers == every[name]
            else leaves[name][_rows(every[name], layers)]
            for name, layers in some.items()
        }

    def trained_of(self, params: Params, seed: Any) -> Params:
        return self._take(params, self._trained)

    def frozen_of(self, params: Params) -> Params:
        return self._take(params, self._frozen)

    def merged(self, trained: Params, frozen: Params) -> Params:
        def leaf(name: str) -> jax.Array:
            if name not in trained or name not in frozen:
                return (trained | frozen)[name]
            slices, own = [], self._trained[name]
            for learns, (first, *rest) in itertools.groupby(self._every[name], own.__contains__):
                row = (own if learns else self._frozen[name]).index(first)
                slices.append((trained if learns else frozen)[name][row : row + 1 + len(rest)])
            return jnp.concatenate(slices)

        return jax.tree.unflatten(jax.tree.structure(self.whole.shapes), map(leaf, self._every))

    @property
    def labels(self) -> Any:
        return _only(self.whole.labels, self._trained)

    def specs(self, ways: Ways) -> Any:
        return _only(resting(self.whole.specs, ways), self._trained)

    def frozen_specs(self, ways: Ways) -> Any:
        return _only(resting(self.whole.specs, ways, across_data=False), self._frozen)


class Adapter(Trainable):
    """LoRA (Hu and others, 2021): a frozen matrix W acts as W + alpha / rank · A B.

    `layers` has the matrices that are adapted. The trained weights are their stacked A and B.
    """

    def __init__(self, config: ModelConfig, lora: LoraConfig, layers: Layers) -> None:
        self.config, self.rank, self.alpha = config, lora.rank, lora.alpha
        self.layers = {name.removeprefix("blocks."): some for name, some in layers.items()}
        super().__init__(build(config))
        self.frozen_shapes = self.whole.shapes

    def trained_of(self, params: Params, seed: Any) -> Params:
        """As in PEFT, A is uniform and B is zero, so that the model begins as it was."""
        trained = {}
        for number, (name, layers) in enumerate(self.layers.items()):
            stack, leaf = stack_and_leaf(name)
            _, inputs, outputs = params[stack][leaf].shape
            key, limit = jax.random.fold_in(jax.random.key(seed), number), inputs**-0.5
            shape = len(layers), inputs, self.rank
            trained[name] = {
                "a": jax.random.uniform(key, shape, jnp.float32, -limit, limit),
                "b": jnp.zeros((len(layers), self.rank, outputs), jnp.float32),
            }
        return trained

    def frozen_of(self, params: Params) -> Params:
        return params

    def _factors(self, trained: Params, name: str) -> list[jax.Array]:
        """A, and B with the scale, for every layer: zeros for one that has no adapter."""
        factors = [trained[name]["a"], trained[name]["b"] * (self.alpha / self.rank)]
        stack = self.config.stacks[stack_and_leaf(name)[0]]
        if len(rows := _rows(stack, self.layers[name])) == len(stack):
            return factors
        return [jnp.zeros((len(stack), *x.shape[1:])).at[rows].set(x) for x in factors]

    def merged(self, trained: Params, frozen: Params) -> Params:
        stacks = {stack: dict(frozen[stack]) for stack in self.config.stacks}
        for name in self.layers:
            stack, leaf = stack_and_leaf(name)
            stacks[stack][leaf] += jnp.matmul(*self._factors(trained, name), precision="highest")
        return frozen | stacks

    def loss(self, trained: Params, batch: Batch, frozen: Params = None) -> Loss:
        """Without merging, which would take a copy of each matrix, and its whole gradient."""
        model = Decoder(self.config, frozen)
        for name in self.layers:
            stack, leaf = stack_and_leaf(name)
            blocks = getattr(model, stack)
            part: nnx.Module = blocks.ffn if leaf in _FEED_FORWARD else blocks.attention
            setattr(part, leaf, Adapted(getattr(part, leaf), *self._factors(trained, name)))
        return decoder_loss(model, batch)

    @property
    def labels(self) -> Any:
        return jax.tree.map(lambda _: Label(True, (1, 2)), self.shapes)

    def specs(self, ways: Ways) -> Any:
        def of_factors(fsdp: int, expert: int = 1, tensor: int = 1) -> Any:
            return jax.tree.map(
                lambda x: P(None, *sharding.split(x.shape[1:], fsdp, expert)), self.shapes
            )

        return resting(of_factors, ways)

    def frozen_specs(self, ways: Ways) -> Any:
        return resting(self.whole.specs, ways, across_data=False)

    def flops_per_token(self, length: int) -> float:
        return super().flops_per_token(length) + 6 * _size(self.shapes)


def _only(tree: Any, some: Layers) -> dict[str, Any]:
    return {name: x for name, x in _named(tree).items() if name in some}


def _without(some: Layers, unwanted: set[tuple[str, Any]]) -> Layers:
    rest = {name: [i for i in some[name] if (name, i) not in unwanted] for name in some}
    return {name: layers for name, layers in rest.items() if layers}


def _targets(config: ModelConfig, lora: LoraConfig, every: Layers) -> Layers:
    if config.factory:
        raise UserError(
            "lora.rank needs a built-in family, since a model.factory does not show its layers. "
            "Put adapters in that model, and give the rest to freeze."
        )
    names = _ATTENTION + linear_attention.MATRICES + (() if config.experts else _FEED_FORWARD)
    leaves = (f"{stack}.{name}" for stack in config.stacks for name in names)
    matrices = {leaf: every[leaf] for leaf in leaves if leaf in every}
    found = patterns.chosen("lora.targets", lora.targets or ["*"], matrices)
    return _without(matrices, {(name, i) for name in matrices for i in matrices[name]} - found)


@functools.cache
def trainable(config: ModelConfig, lora: LoraConfig, freeze: tuple[str, ...]) -> Trainable:
    """An adapter if `lora` has a rank, and else the weights, but for what `freeze` matches."""
    whole = build(config)
    if not (lora.rank or freeze):
        return Trainable(whole)
    stacks = {} if config.factory else config.stacks
    every: Layers = {name: stacks.get(name.split(".")[0], [None]) for name in _named(whole.shapes)}
    candidates = _targets(config, lora, every) if lora.rank else every
    if not (trained := _without(candidates, patterns.chosen("freeze", freeze, every))):
        names = patterns.listed(candidates)
        raise UserError(f"freeze leaves nothing to train: it matches all of {names}.")
    return Adapter(config, lora, trained) if lora.rank else Unfrozen(whole, every, trained)
