"""MaxText with SparseLoCo against its own DiLoCo: one model, one text, and one table.

DECOUPLE_GCLOUD=TRUE python -m scripts.maxtext_against_diloco [--steps 300]

It needs the packages of `.ci/frameworks.txt`. Each row is MaxText's training loop on four replicas,
on bytes of this Python's standard library. Its loss is the anchor's, on files that were held out.
"""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
import transformers
import tyro
from flax import nnx

import sparseloco_jax as sl
from sparseloco_jax.data.files import standard_library
from sparseloco_jax.frameworks.maxtext import sparseloco, train

CONFIG = Path(__file__).parents[1] / "examples/maxtext_tiny.yml"
REPLICAS, LENGTH, HELD_OUT, TIMED_ROUNDS = 4, 64, 1024, 3


def write_text(folder: Path) -> np.ndarray:
    """Writes the training text and a tokenizer of bytes, and returns the held-out tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bare = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    bare.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    # The byte 0 pads, since no source file has it.
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bare, pad_token="Ā")
    tokenizer.save_pretrained(folder / "tokenizer")

    texts = [path.read_bytes().decode("ascii", "ignore") for path in standard_library()]
    held_out = "".join(texts[::20])
    del texts[::20]
    rng = np.random.default_rng(0)

    def pieces(text: str) -> list[str]:
        starts = rng.permutation(len(text) // LENGTH) * LENGTH
        return [text[start : start + LENGTH] for start in starts]

    pq.write_table(pa.table({"text": pieces("".join(texts))}), folder / "train.parquet")
    return np.array([tokenizer.encode(piece) for piece in pieces(held_out)[:HELD_OUT]])


def loss_of_anchor(config: Any, graph: Any, state: Any, tokens: np.ndarray) -> float:
    one = jax.tree.map(lambda x: x[0], state.inner_state)
    model = nnx.merge(graph, one).model
    nnx.update(model, state.params)
    ones = np.ones_like(tokens[:, 1:])
    batch = {
        "inputs": tokens[:, :-1],
        "targets": tokens[:, 1:],
        "inputs_position": ones.cumsum(1) - 1,
        "inputs_segmentation": ones,
        "targets_segmentation": ones,
    }
    loss = nnx.jit(lambda m, b: train.loss_fn(m, config, b, None, None, is_train=False)[0])
    size = config.micro_batch_size_to_eval_on
    parts = [{k: v[at : at + size] for k, v in batch.items()} for at in range(0, HELD_OUT, size)]
    return statistics.mean(float(loss(model, part)) for part in parts)


def run(folder: Path, tokens: np.ndarray, steps: int, settings: str) -> dict[str, Any]:
    """Trains, and keeps the compiled step with its arguments, to be timed beside the others."""
    words = (
        f"run_name=run base_output_directory={folder} steps={steps} enable_checkpointing=false "
        f"ici_diloco_parallelism={REPLICAS} per_device_batch_size=8 dataset_type=grain "
        f"grain_file_type=parquet grain_train_files={folder}/train.parquet grain_worker_count=0 "
        f"tokenizer_type=huggingface tokenizer_path={folder}/tokenizer add_bos=false add_eos=false "
        f"packing=false {settings}"
    )
    config, recorder = train.initialize(["train", str(CONFIG), *words.split()])
    seen: dict[str, Any] = {}
    iterate, compile_step = train.training_loop_iteration, train.aot_compile_step

    def compiling(*args: Any, **kwargs: Any) -> Any:
        return seen.setdefault("compiled", compile_step(*args, **kwargs))

    def iterating(on_device: dict, on_host: dict, *args: Any, **kwargs: Any) -> Any:
        seen.update(on_device, loader=on_host["data_loader"])
        # Collectives among CPU devices can starve each other when several steps are in flight.
        return jax.block_until_ready(iterate(on_device, on_host, *args, **kwargs))

    with mock.patch.multiple(train, aot_compile_step=compiling, training_loop_iteration=iterating):
        seen["state"] = train.train_loop(config, recorder)
    seen["loss"] = loss_of_anchor(config, seen["model"], seen["state"], tokens)
    seen["batch"], seen["period"] = seen["loader"].load_next_batch(), config.diloco_sync_period
    return seen


def time_a_round(row: dict[str, Any]) -> list[float]:
    seconds = []
    for _ in range(row["period"]):
        # MaxText's step returns its counter in another container than it was compiled for.
        leaves = jax.tree.leaves((row["state"], row["batch"], row["init_rng"]))
        args, _ = jax.tree.unflatten(row["compiled"].in_tree, leaves)
        start = time.process_time()
        step = row["compiled"](*args)
        row["state"], _ = jax.block_until_ready(step)
        seconds.append(time.process_time() - start)
    return seconds


def main(steps: int = 300, outer_rates: tuple[float, ...] = (0.3, 0.7)) -> None:
    """Args:
    steps: a multiple of 15.
    outer_rates: a row of MaxText's DiLoCo for each. Its default is 0.3.
    """
    jax.config.update("jax_num_cpu_devices", REPLICAS)
    methods: dict[str, Any] = {"SparseLoCo, its defaults": (sparseloco(), "")} | {
        f"MaxText's DiLoCo, outer rate {rate}": (
            contextlib.nullcontext(),
            f"diloco_outer_lr={rate}",
        )
        for rate in outer_rates
    }
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        tokens = write_text(Path(folder))
        for name, (method, settings) in methods.items():
            with method:
                rows[name] = run(Path(folder), tokens, steps, settings)
            print(f"{name}: {rows[name]['loss']:.3f}", flush=True)

    # In turn, so that whatever else the machine does falls on all rows alike.
    rounds = np.array([[time_a_round(row) for row in rows.values()] for _ in range(TIMED_ROUNDS)])
    print("| | Loss | Bytes at a sync | Between syncs | A step, CPU ms | With a sync |")
    print("| --- " * 6 + "|")
    for (name, row), ms in zip(rows.items(), 1000 * rounds.swapaxes(0, 1), strict=True):
        sent = [
            sl.link_bytes(row["compiled"], row["mesh"], "diloco", sync=s) for s in (True, False)
        ]
        times = f"{np.median(ms[:, :-1]):.0f} | {np.median(ms[:, -1]):.0f}"
        print(f"| {name} | {row['loss']:.3f} | {sent[0]:,} | {sent[1]:,} | {times} |")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
