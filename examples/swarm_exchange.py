"""Your own training loop as a peer of a swarm. Here two peers share a process and a directory.

On separate machines, each would call `train` once, with an s3:// URL and its own key.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparseloco_jax import swarm

TRUE_WEIGHTS = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32) / 8
START = {"w": jnp.zeros((64, 64))}
STEPS, BATCH = 10, 64
inner = optax.adam(1e-3)


def loss(params: Any, x: Any) -> jax.Array:
    return jnp.mean((x @ params["w"] - x @ TRUE_WEIGHTS) ** 2)


@jax.jit
def step(params: Any, state: Any, x: Any) -> tuple[Any, Any]:
    updates, state = inner.update(jax.grad(loss)(params, x), state)
    return optax.apply_updates(params, updates), state


def train(store: Path, key: Path, directory: Path) -> tuple[str, float]:
    with swarm.Exchange(store, START, key=key, directory=directory) as exchange:
        params, state = exchange.join(inner.init(START))
        while not exchange.finished:
            data = np.random.default_rng(exchange.part)
            steps = 0
            while steps < STEPS and not (steps and exchange.hurried()):
                params, state = step(params, state, data.normal(size=(BATCH, 64)))
                steps += 1
            exchange.send(params, tokens=steps * BATCH, keep=state)
            params = exchange.receive(params)
        return exchange.checksum, float(loss(exchange.anchor, 8 * np.eye(64)))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        store, alice, bob = (Path(folder, name) for name in ("store", "alice.pem", "bob.pem"))
        swarm.create(store, START, key=alice, rounds=60)
        swarm.admit(store, swarm.keygen(bob), key=alice, name="bob")
        print(f"start: loss {loss(START, 8 * np.eye(64)):.3f}")
        peers = {key: pool.submit(train, store, key, key.with_suffix("")) for key in (alice, bob)}
        for key, peer in peers.items():
            checksum, final = peer.result()
            print(f"{key.stem}: loss {final:.3f} checksum {checksum[:16]}")


if __name__ == "__main__":
    main()
