"""SparseLoCo in MaxText's trainer, in place of its DiLoCo.

    python -m sparseloco_jax.frameworks.maxtext ARGUMENTS_OF_MAXTEXT enable_diloco=true

All of our state is the optimizer's, so MaxText shards, saves and restores it as it does Adam's.
"""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import maxtext
import optax
from absl import app
from flax import nnx
from jax.sharding import Mesh

# isort: off
# MaxText's modules import each other in a circle, which only its trainer enters safely.
from maxtext.trainers.pre_train import train
from maxtext.optimizers import optimizers
from maxtext.trainers.diloco import utils as diloco
from maxtext.trainers.diloco.utils import spmd_diloco_checkpointing as stored

# isort: on
from sparseloco_jax.frameworks.vmapped import for_vmap
from sparseloco_jax.transforms import presets
from sparseloco_jax.transforms.replicas import unstacked

_VERSION, _AXIS = "0.2.7", "diloco"
_NO_MEANING = {
    "enable_streaming_diloco": (False, "Pass fragments=N to sparseloco()."),
    "diloco_outer_lr": (0.3, "Pass outer_learning_rate to sparseloco()."),
    "diloco_outer_momentum": (0.9, "The error buffer takes the place of outer momentum."),
}
"""MaxText's settings that we would ignore, their defaults, and what to do instead."""


def _check(config: Any) -> None:
    if not config.enable_diloco:
        raise ValueError(
            "SparseLoCo runs on MaxText's DiLoCo replicas. Pass enable_diloco=true and "
            "dcn_diloco_parallelism=REPLICAS."
        )
    for name, (default, fix) in _NO_MEANING.items():
        if getattr(config, name) != default:
            raise ValueError(f"{name} sets MaxText's own outer step, so leave it out. {fix}")
    if config.steps % config.diloco_sync_period:
        raise ValueError(
            f"The steps after the last sync would not reach the model. Make steps ({config.steps}) "
            f"a multiple of diloco_sync_period ({config.diloco_sync_period})."
        )


def _anchoring(set_up: Callable[..., Any]) -> Callable[..., Any]:
    """MaxText loads weights after the optimizer's `init`, which has taken the random ones."""

    def name(path: Any) -> str:
        return jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value")

    def anchored(state: Any, *args: Any, **named: Any) -> Any:
        if (new := set_up(state, *args, **named)) is state:  # It resumes.
            return state
        weights = {name(path): x for path, x in jax.tree.leaves_with_path(new.inner_state)}

        def anchor(path: Any, old: Any) -> Any:
            _, is_anchor, leaf = name(path).partition("optimizer/opt_state/anchor/")
            if not (is_anchor and isinstance(old, jax.Array)):
                return old
            return weights[f"model/{leaf}"].astype(old.dtype, copy=True)

        return new.replace(inner_state=jax.tree.map_with_path(anchor, new.inner_state))

    return anchored


def _publish_anchor(state: Any, outer_optimizer: Any, mesh: Mesh) -> Any:
    """The optimizer has synced. `params` is what MaxText's checkpoints offer to its other tools."""
    anchor = nnx.to_pure_dict(state.inner_state.optimizer.opt_state.anchor)
    moved = dict(jax.tree.leaves_with_path(anchor))

    def newest(path: Any, old: jax.Array) -> jax.Array:
        return unstacked(_AXIS, moved[path]).astype(old.dtype) if path in moved else old

    return state.replace(params=jax.tree.map_with_path(newest, state.params))


def _counting_all_replicas(convert: Callable[..., Any]) -> Callable[..., Any]:
    """MaxText restores `dcn_diloco_parallelism` replicas, and so fails if there are `ici` ones."""

    def converted(*args: Any, config: Any = None) -> Any:
        if config is None:  # It is saving, and passes the settings by position.
            return convert(*args)
        count = types.SimpleNamespace(dcn_diloco_parallelism=config.num_diloco_replicas)
        return convert(*args, config=count)

    return converted


@contextlib.contextmanager
def sparseloco(**options: Any) -> Iterator[None]:
    """While this is open, MaxText trains with SparseLoCo. `options` are those of `sl.sparseloco`.

    MaxText has no hook for an optimizer or a sync, so its functions are replaced meanwhile.
    """
    if maxtext.__version__ != _VERSION:
        raise RuntimeError(
            f"This adapter replaces functions of MaxText {_VERSION}, and another release may "
            f"not call them. Found {maxtext.__version__}: install maxtext=={_VERSION}."
        )
    if "sync_every" in options:
        raise TypeError("Set MaxText's diloco_sync_period in place of sync_every.")
    presets.sparseloco(optax.identity(), options.get("fragments", 1), **options)  # To fail early.
    own_optimizer = optimizers.get_optimizer

    def get_optimizer(config: Any, schedule: Any, model: Any, mesh: Mesh) -> Any:
        _check(config)
        specs = jax.tree.map(lambda x: x.sharding.spec, nnx.state(model, nnx.Param))
        inner = own_optimizer(config, schedule, model, mesh=mesh)
        every = config.diloco_sync_period
        ours = {"param_specs": specs, "steps": config.steps}
        tx = presets.sparseloco(inner, every, _AXIS, **ours | options)
        return for_vmap(tx, mesh, _AXIS)

    names = "to_diloco_checkpoint_dict", "from_diloco_checkpoint_dict"
    converters: Any = {name: _counting_all_replicas(getattr(stored, name)) for name in names}
    set_up = _anchoring(diloco.setup_diloco_initial_state)
    with (
        mock.patch.multiple(stored, **converters),
        mock.patch.object(optimizers, "get_optimizer", get_optimizer),
        mock.patch.object(diloco, "synchronize_full_state", _publish_anchor),
        mock.patch.object(diloco, "setup_diloco_initial_state", set_up),
    ):
        yield


if __name__ == "__main__":
    with sparseloco():
        app.run(train.main)
