"""A Flax NNX network with BatchNorm on four replicas, saved and resumed with Orbax.

BatchNorm's running statistics have no gradient, so keep them away from the optimizer: compression
would delay them, and could make a variance negative. Each replica keeps its own while it trains,
and they are averaged at every sync, so that the anchor has one set to be evaluated with. They are
few, so they travel uncompressed. Give BatchNorm no `axis_name`, or they would at every step.

python examples/nnx_batch_norm.py [FOLDER]    # The same folder again resumes.
"""

import functools
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import nnx

import sparseloco_jax as sl

REPLICAS, ROUNDS, H = 4, 30, 15
TEACHER = jax.random.normal(jax.random.key(0), (64, 8)) / 8


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Linear(64, 128, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(128, momentum=0.9, rngs=rngs)
        self.last = nnx.Linear(128, 8, rngs=rngs)

    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        return self.last(nnx.relu(self.norm(self.first(x), use_running_average=not training)))


graph, first_params, first_statistics = nnx.split(Network(nnx.Rngs(0)), nnx.Param, nnx.BatchStat)
tx = sl.sparseloco(optax.adamw(2e-3), sync_every=H, axis_name="replica")


def loss(params: nnx.State, statistics: nnx.State, key: jax.Array, training: bool) -> tuple:
    network = nnx.merge(graph, params, statistics, copy=True)
    x = jax.random.normal(key, (64, 64))
    error = jnp.mean((network(3 * x + 1, training) - x @ TEACHER) ** 2)
    return error, nnx.state(network, nnx.BatchStat)


def step(state: dict, key: jax.Array) -> tuple[dict, None]:
    params = state["params"]
    grads, statistics = jax.grad(loss, has_aux=True)(params, state["statistics"], key, True)
    updates, optimizer = tx.update(grads, state["optimizer"], params)
    params = optax.apply_updates(params, updates)
    return {"params": params, "statistics": statistics, "optimizer": optimizer}, None


@jax.jit
@functools.partial(jax.vmap, axis_name="replica")
def one_round(state: dict, keys: jax.Array) -> dict:
    state, _ = jax.lax.scan(step, state, keys)
    return state | {"statistics": jax.lax.pmean(state["statistics"], "replica")}


def train(folder: Path, rounds: int = ROUNDS) -> dict:
    """Saves all of every replica's state: its error buffer holds what it has not sent yet."""
    state = {"params": first_params, "statistics": first_statistics}
    state["optimizer"] = tx.init(first_params)
    state = jax.tree.map(lambda x: jnp.stack([x] * REPLICAS), state)
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(folder.resolve(), options=options) as checkpoints:
        if done := checkpoints.latest_step() or 0:
            state = checkpoints.restore(done, args=ocp.args.StandardRestore(state))
        for number in range(done + 1, rounds + 1):
            state = one_round(state, jax.random.split(jax.random.key(number), (REPLICAS, H)))
            if number % 10 == 0:
                checkpoints.save(number, args=ocp.args.StandardSave(state))
    return state


def evaluate(state: dict) -> float:
    anchor = sl.synced_params(state["optimizer"]), state["statistics"]
    return float(loss(*jax.tree.map(lambda x: x[0], anchor), jax.random.key(0), False)[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        final_loss = evaluate(train(Path(sys.argv[1] if sys.argv[1:] else scratch)))
    print(f"The loss fell from over 1 to {final_loss:.4f}")
