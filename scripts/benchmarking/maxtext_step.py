"""MaxText's own training step, for the model and the batch of one of our runs."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import maxtext
import numpy as np
from flax.core.spmd import logical_axis_rules
from jax.sharding import Mesh

# isort: off
# MaxText's modules import each other in a circle, which only its trainer enters safely.
from maxtext.trainers.pre_train import train, train_compile
from maxtext.configs import pyconfig
from maxtext.utils import maxtext_utils, sharding

# isort: on
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.config import Config

_BLOCKS = {"llama": "llama2", "qwen3": "qwen3", "qwen3_moe": "qwen3_moe"}
_ALONE = {
    "run_name": "step",
    "base_output_directory": "unused",
    "skip_jax_distributed_system": True,
    "enable_checkpointing": False,
    "enable_goodput_recording": False,
    "monitor_goodput": False,
    "enable_tensorboard": False,
    "log_config": False,
    "jax_cache_dir": "",
    "dataset_type": "synthetic",
}


def _settings(config: Config, devices: Sequence[Any]) -> dict[str, Any]:
    model, on_cpu = config.model, devices[0].platform == "cpu"
    if model.family not in _BLOCKS:
        raise UserError(f"MaxText is compared on these families only: {', '.join(_BLOCKS)}.")
    settings = _ALONE | {
        "hardware": "cpu" if on_cpu else devices[0].platform,
        "decoder_block": _BLOCKS[model.family],
        "use_qk_norm": model.traits.head_norms,
        "vocab_size": model.vocab_size,
        "base_emb_dim": model.width,
        "base_mlp_dim": model.ffn,
        "base_num_decoder_layers": model.layers,
        "base_num_query_heads": model.heads,
        "base_num_kv_heads": model.num_kv_heads,
        "head_dim": model.head_size,
        "logits_via_embedding": model.tie_embeddings,
        "enable_dropout": False,
        "packing": False,
        "dtype": model.dtype,
        "max_target_length": config.data.sequence_length,
        "per_device_batch_size": config.microbatch / len(devices),
        "gradient_accumulation_steps": config.inner.accumulate,
        "attention": {"cpu": "dot_product", "tpu": "flash"}.get(
            devices[0].platform, "cudnn_flash_jax"
        ),
    }
    if len(devices) != jax.device_count():  # It would size the batch by this machine's.
        settings |= {"compile_topology": "a3", "compile_topology_num_slices": len(devices) // 8}
    if model.experts:
        settings |= {
            "num_experts": model.experts,
            "num_experts_per_tok": model.active_experts,
            "base_moe_mlp_dim": model.ffn,
            "norm_topk_prob": model.normalize_routing,
            "megablox": devices[0].platform == "tpu",
        }
    return settings


class Step:
    """`compiled` takes a state and a batch, shaped as `arguments`, and gives the next state first.

    `overrides` are MaxText's settings, as `remat_policy=minimal`.
    """

    def __init__(self, config: Config, devices: Sequence[Any], overrides: Sequence[str]) -> None:
        settings = _settings(config, devices) | dict(one.split("=", 1) for one in overrides)
        base = Path(maxtext.__file__).parent / "configs" / "base.yml"
        with contextlib.redirect_stdout(io.StringIO()):
            theirs = pyconfig.initialize(
                ["", str(base), *(f"{k}={v}" for k, v in settings.items())]
            )
        # Its axes are taken as given, whatever nodes the devices are in.
        sizes = list(theirs.ici_parallelism)
        self.mesh = mesh = Mesh(np.reshape(devices, sizes), theirs.mesh_axes)
        self.arguments, _, placed, _, model = train_compile.get_shaped_inputs(mesh, theirs)
        weights, placed = sharding.maybe_update_params_sharding_with_opt(theirs, placed)
        placed = sharding.build_zero1_input_state_mesh_shardings(theirs, placed, weights)
        batch = sharding.get_input_data_sharding(theirs, mesh)
        step, *how = maxtext_utils.get_functional_train_with_signature(
            train.train_step, batch, placed, model, theirs, weights
        )
        rules = logical_axis_rules(theirs.logical_axis_rules)
        self.compiled = train_compile.jit_and_compile(
            step, self.arguments, {}, mesh, *how, theirs, rules
        )
