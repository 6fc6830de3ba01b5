"""A Llama's loss and gradient on the CPU: this checkout, another one, and `transformers`.

python scripts/bench_step.py [--before FOLDER] [--turns 15]

All start from the same exported weights, and take turns, each in a process of its own. The times
are CPU seconds of all threads, so that other work on the machine does not count.
"""

import contextlib
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import tyro

ROOT = Path(__file__).parent.parent
SHAPES = {
    "quickstart": ({}, (8, 64)),
    "wider": ({"vocab_size": 4096, "width": 256, "layers": 6, "kv_heads": 2, "ffn": 768}, (4, 256)),
}


def ours(checkout: Path, folder: Path, tokens: np.ndarray) -> Callable[[], float]:
    sys.path.insert(0, str(checkout))
    import jax

    from sparseloco_jax import models

    assert Path(models.__file__).is_relative_to(checkout), f"{checkout} holds no sparseloco_jax."
    config = models.pretrained_config(folder)
    params = models.load_pretrained(folder, config)
    step = jax.jit(jax.value_and_grad(partial(models.loss, config)))
    return lambda: float(jax.block_until_ready(step(params, tokens))[0])


def theirs(folder: Path, tokens: np.ndarray) -> Callable[[], float]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    # Idle threads of OpenMP spin, which would count as CPU time.
    torch.set_num_threads(1)
    model, both = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.tensor(tokens)

    def step() -> float:
        model.zero_grad()
        logits = model(both[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), both[:, 1:].flatten())
        loss.backward()
        return loss.item()

    return step


def serve(make: Callable, pipe: Connection) -> None:
    """Makes the step for each model that it is sent, and times it whenever it is sent None."""
    while True:
        if task := pipe.recv():
            step = make(*task)
        start, losses = time.process_time(), [step()]
        while time.process_time() < start + 0.2:
            losses.append(step())
        pipe.send(((time.process_time() - start) / len(losses), losses[0]))


def ask(pipe: Connection, task: tuple | None = None) -> tuple[float, float]:
    pipe.send(task)
    return pipe.recv()


def main(before: Path | None = None, turns: int = 15) -> None:
    """Prints the median time of each, and the median ratio to this checkout's.

    Args:
        before: Another checkout, such as that of the last release.
        turns: How often each is timed.
    """
    import jax

    from sparseloco_jax import models

    makers = {"this checkout": partial(ours, ROOT.resolve()), "transformers, eager": theirs}
    if before:
        makers[str(before)] = partial(ours, before.resolve())
    context, pipes = multiprocessing.get_context("spawn"), {}
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name, make in makers.items():
            pipes[name], far = context.Pipe()
            process = context.Process(target=serve, args=(make, far))
            process.start()
            far.close()
            stack.callback(process.terminate)
        for title, (shape, (batch, length)) in SHAPES.items():
            config = models.ModelConfig(**shape)
            params = jax.jit(partial(models.init_params, config))(jax.random.key(0))
            models.save_pretrained(scratch / title, config, params)
            tokens = np.random.default_rng(0).integers(0, config.vocab_size, (batch, length + 1))
            losses = [ask(pipe, (scratch / title, tokens))[1] for pipe in pipes.values()]
            assert np.ptp(losses) < 1e-4, f"They compute different losses: {losses}"
            seconds = np.array([[ask(pipe)[0] for pipe in pipes.values()] for _ in range(turns)])
            weights = sum(leaf.size for leaf in jax.tree.leaves(params))
            print(f"{title}: {weights:,} weights, {batch}×{length} tokens, float32")
            for name, own in zip(pipes, seconds.T, strict=True):
                ratio = statistics.median(own / seconds[:, 0])
                print(f"  {name:<24}{1e3 * statistics.median(own):8.1f} ms{ratio:7.2f}×")


if __name__ == "__main__":
    tyro.cli(main)
