"""How often are honest and bad payloads left out, and what does one bad peer cost in loss?

python scripts/swarm_bad_peers.py [--steps 600] [--seed 0] [--unscored]

Peers train the quickstart's Llama through a directory, each with an `Exchange` in this process.
The bad one trains too, spoils its payload, and doubles its norm, the most that clipping lets pass.
"""

import collections
import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import tyro

import sparseloco_jax as sl
from sparseloco_jax import data, models, swarm
from sparseloco_jax.settings import updated
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.trainer.transport import SCORE_BATCHES
from sparseloco_jax.swarm.views import status
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import build_method
from sparseloco_jax.training.presets import load_config

HONEST = 4
Attack = Callable[[np.ndarray, np.random.Generator], np.ndarray]
ATTACKS: dict[str, Attack] = {
    "noise": lambda x, rng: rng.permuted(x) * rng.choice(np.float32([-1, 1]), x.shape),
    "flipped": lambda x, _: -x,
}


class Training:
    """The model, the data and the compiled programs that all peers share."""

    def __init__(self, config: Config) -> None:
        self.config, self.method = config, build_method(config)
        self._model, corpus = models.build(config.model), data.open_corpus(config.data)
        self.text, self._held_out = np.asarray(corpus.train[:]), np.asarray(corpus.validation[:])
        self.init = jax.jit(self._model.init)
        self.first = self.init(jax.random.key(config.seed))
        self.loss, self.steps = jax.jit(self._loss), jax.jit(self._steps)
        self.compress = jax.jit(self._compress)

    def draw(self, tokens: np.ndarray, rng: np.random.Generator, batches: int) -> np.ndarray:
        size, length = self.config.data.batch_size, self.config.data.sequence_length + 1
        starts = rng.integers(0, len(tokens) - length, (batches, size, 1))
        return np.int32(tokens[starts + np.arange(length)])

    def _loss(self, params: Any, tokens: Any) -> jax.Array:
        return self._model.loss(params, models.Batch(tokens))[0]

    def held_out_loss(self, params: Any, seed: int, batches: int) -> float:
        drawn = self.draw(self._held_out, np.random.default_rng(seed), batches)
        return float(np.mean([self.loss(params, tokens) for tokens in drawn]))

    def _steps(self, weights: Any, inner: Any, batches: Any) -> tuple[Any, Any]:
        def step(carry: Any, tokens: Any) -> Any:
            weights, inner = carry
            updates, inner, _ = self.method.step(
                jax.grad(self._loss)(weights, tokens), inner, weights
            )
            return (optax.apply_updates(weights, updates), inner), None

        return jax.lax.scan(step, (weights, inner), batches)[0]

    def _compress(self, start: Any, weights: Any, state: Any) -> tuple[Any, Any]:
        payloads, state = self.method.sender.update(optax.tree.sub(start, weights), state, start)
        return sl.decode(payloads), state


class Honest:
    def __init__(self, training: Training, folder: Path, number: int, **chains: Any) -> None:
        self._training, method = training, training.method
        self._rng = np.random.default_rng([training.config.seed, number])
        self.exchange = swarm.Exchange(
            folder / "store",
            training.first,
            directory=folder / str(number),
            key=folder / f"{number}.pem",
            loss=lambda params: training.held_out_loss(params, self.exchange.round, SCORE_BATCHES),
            **(chains or {"compressor": method.sender, "step_ahead": method.step_ahead}),
        )
        self._params, self._inner = self.exchange.join()[0], method.inner.init(training.first)

    def _offer(self, weights: Any) -> Any:
        return weights

    def send(self) -> None:
        training = self._training
        batches = training.draw(training.text, self._rng, training.config.sync_every)
        weights, self._inner = training.steps(self._params, self._inner, batches)
        self._params = self._offer(weights)
        self.exchange.send(self._params, batches.size)

    def receive(self) -> None:
        self._params = self.exchange.receive(self._params)


class Bad(Honest):
    """Its exchange has no error buffer: taking its lies back would give it away by its norm."""

    def __init__(self, training: Training, folder: Path, attack: Attack) -> None:
        plain = optax.chain(sl.chunked_top_k(), sl.quantize())
        super().__init__(training, folder, HONEST, compressor=plain)
        self._attack, self._error = attack, training.method.sender.init(training.first)

    def _offer(self, weights: Any) -> Any:
        honest, self._error = self._training.compress(self._params, weights, self._error)
        lie = jax.tree.map(lambda x: self._attack(np.asarray(x), self._rng), honest)
        return optax.tree.add_scale(self._params, -2, lie)


def run(
    training: Training, folder: Path, attack: str | None, score: bool, stride: float
) -> tuple[float, str]:
    """The final loss, and how often payloads were left out."""
    count, store, founder = HONEST + bool(attack), folder / "store", folder / "0.pem"
    rounds = training.config.steps // training.config.sync_every
    settings = swarm.Settings(quorum=count, grace=600, score=score)
    swarm.create(
        store, training.first, key=founder, settings=settings, rounds=rounds, stride=stride
    )
    for n in range(1, count):
        name = "bad" if n == HONEST else f"honest-{n}"
        swarm.admit(store, swarm.keygen(folder / f"{n}.pem"), key=founder, name=name, seals=False)
    with contextlib.ExitStack() as stack:
        peers = [Honest(training, folder, n) for n in range(HONEST)]
        peers += [Bad(training, folder, ATTACKS[attack])] if attack else []
        for peer in peers:
            stack.enter_context(peer.exchange)
        for _ in range(rounds):
            for peer in peers:
                peer.send()
            for peer in peers:  # The founder first: it scores the payloads while it waits.
                peer.receive()
        loss = training.held_out_loss(peers[0].exchange.anchor, seed=rounds, batches=128)
    exclusions = status.report(open_store(store), rounds)["exclusions"]
    out = collections.Counter(entry["peer"] == "bad" for entry in exclusions)
    caught = f", bad {out[True]} of {rounds}" if attack else ""
    return loss, f"left out: honest {out[False]} of {HONEST * rounds}{caught}"


def main(steps: int = 600, seed: int = 0, unscored: bool = False, stride: float = 0) -> None:
    """--unscored also runs each attack without scoring."""
    cases = [(attack, True) for attack in (None, *ATTACKS)]
    cases += [(attack, False) for attack in ATTACKS] * unscored
    with tempfile.TemporaryDirectory() as scratch:
        jax.config.update("jax_compilation_cache_dir", f"{scratch}/compiled")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        feedback = {"compress": {"decay": 0.95}, "outer": {"step_ahead": 0.6}}
        training = Training(
            updated(load_config("quickstart"), feedback | {"steps": steps, "seed": seed})
        )
        losses = []
        for n, (attack, score) in enumerate(cases):
            loss, counts = run(training, Path(scratch, str(n)), attack, score, stride)
            losses.append(loss)
            name = f"{attack or 'no bad peer'}, scoring {'on' if score else 'off'}"
            print(f"{name:24} loss {loss:.4f} ({loss / losses[0] - 1:+.1%}); {counts}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
