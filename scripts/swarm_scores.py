"""How often do scoring and screening leave out an honest payload, and how often a bad one?

python -m scripts.swarm_scores [--seed 0] [--peers 4] [--steps 900] [--record FILE.json]

Honest peers train the quickstart's Llama in one process. In each round, each kind of bad payload
is judged beside theirs, as one more peer. Only honest payloads are applied, and all of them.
"""

import collections
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import tyro

from scripts.swarm_bad_peers import spoiled
from sparseloco_jax import data, models
from sparseloco_jax.compress.payload import is_compressed
from sparseloco_jax.swarm.peer.transport import SCORE_BATCHES
from sparseloco_jax.swarm.protocol import scoring, screening
from sparseloco_jax.swarm.protocol.shared_state import Measure
from sparseloco_jax.swarm.state import aggregate, strips
from sparseloco_jax.swarm.state.anchor import SCORE_STEP
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import build_method
from sparseloco_jax.training.presets import load_config
from sparseloco_jax.transforms.payloads import decode

ATTACKS = "noise", "flipped"


def measure(payloads: Any) -> Measure:
    leaves = jax.tree.leaves(payloads, is_leaf=is_compressed)
    return aggregate.measure([strips.cut(leaves, s) for part in strips.parts(leaves) for s in part])


def train(config: Config, peers: int) -> list[dict[str, Any]]:
    """What a sealer would see in each round."""
    model, method = models.build(config.model), build_method(config)
    corpus, rng = data.open_corpus(config.data), np.random.default_rng(config.seed)
    size, length = config.data.batch_size, config.data.sequence_length + 1

    def draw(tokens: np.ndarray, *shape: int) -> np.ndarray:
        return tokens[rng.integers(0, len(tokens) - length, (*shape, 1)) + np.arange(length)]

    def loss(params: Any, tokens: Any) -> Any:
        return model.loss(params, models.Batch(tokens.astype(np.int32)))[0]

    @jax.jit
    def peer_round(anchor: Any, inner: Any, sender: Any, batches: Any) -> Any:
        def step(carry: Any, tokens: Any) -> Any:
            updates, inner, _ = method.step(jax.grad(loss)(carry[0], tokens), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), inner), None

        (weights, inner), _ = jax.lax.scan(step, (method.start(anchor, sender), inner), batches)
        return *method.propose(anchor, weights, sender, True), inner

    @jax.jit
    def commit(anchor: Any, deltas: Any) -> Any:
        def mean(*sent: Any) -> Any:
            return sum(sent) / jax.numpy.maximum(sum(x != 0 for x in sent), 1)

        return method.commit(anchor, jax.tree.map(mean, *deltas), method.receiver.init(anchor))[0]

    dense = jax.jit(lambda tree: jax.tree.map(decode, tree, is_leaf=is_compressed))
    after = jax.jit(lambda p, d, step, x: loss(jax.tree.map(lambda p, d: p - step * d, p, d), x))
    anchor = jax.jit(model.init)(jax.random.key(config.seed))
    states = [jax.jit(lambda p: (method.inner.init(p), method.sender.init(p)))(anchor)] * peers
    text, held_out, rounds = np.asarray(corpus.train[:]), np.asarray(corpus.validation[:]), []
    for _ in range(config.steps // config.sync_every):
        sent = [peer_round(anchor, *s, draw(text, config.sync_every, size)) for s in states]
        states = [(inner, sender) for _, sender, inner in sent]
        payloads = jax.device_get([payload for payload, _, _ in sent])
        measures = list(map(measure, payloads))
        bad = [
            jax.tree.map(lambda p, a=a: spoiled(p, a, rng), payloads[0], is_leaf=is_compressed)
            for a in ATTACKS
        ]
        deltas, tokens = list(map(dense, payloads + bad)), draw(held_out, SCORE_BATCHES * size)
        before = after(anchor, deltas[0], 0.0, tokens)
        gains = [float(before - after(anchor, d, SCORE_STEP, tokens)) for d in deltas]
        shares = [screening.shared(a, b) for n, a in enumerate(measures) for b in measures[:n]]
        rounds.append(
            {
                "loss": float(before),
                "honest": gains[:peers],
                **dict(zip(ATTACKS, gains[peers:], strict=True)),
                "shared": shares,
                "copy_threshold": screening.copy_threshold(measures),
                "breadths": list(map(screening.breadth, measures)),
                "concentrated": len(screening.concentrated(measures)),
            }
        )
        anchor = commit(anchor, deltas[:peers])
    return rounds


def show(rounds: list[dict[str, Any]]) -> None:
    peers = len(rounds[0]["honest"])
    for attack in (None, *ATTACKS):
        out = collections.Counter(
            n < peers
            for r in rounds
            for n in scoring.doubted(r["honest"] + ([r[attack]] if attack else []))
        )
        caught = f"; bad {out[False]} of {len(rounds)}" if attack else ""
        honest = f"honest {out[True]} of {peers * len(rounds)}"
        print(f"{attack or 'no bad peer':12} left out: {honest}{caught}")
    shared = [max(r["shared"]) for r in rounds]
    copies = sum(share >= r["copy_threshold"] for r in rounds for share in r["shared"])
    print(f"Honest pairs share at most {shared[0]:.0%} of their indices in the first round,")
    print(f"and {max(shared[10:], default=0):.0%} after the tenth. Taken for copies: {copies}.")
    print(f"Taken for concentrated: {sum(r['concentrated'] for r in rounds)}.")


def main(seed: int = 0, peers: int = 4, steps: int = 900, record: Path | None = None) -> None:
    """With --record, a file that exists is judged again, with no training."""
    if record and record.exists():
        return show(json.loads(record.read_text()))
    config = Config.from_dict(load_config("quickstart").to_dict() | {"steps": steps, "seed": seed})
    rounds = train(config, peers)
    if record:
        record.write_text(json.dumps(rounds))
    return show(rounds)


if __name__ == "__main__":
    tyro.cli(main)
