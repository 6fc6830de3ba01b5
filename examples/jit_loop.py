"""A data-parallel loop that is sharded by `jit`. It also runs without the five marked lines.

JAX_NUM_CPU_DEVICES=4 python examples/jit_loop.py
"""

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl  # added

SPECS = {"kernel": P("fsdp")}
TEACHER = jax.random.normal(jax.random.key(0), (128, 64)) / 128**0.5
mesh = jax.make_mesh((2, 2), ("data", "fsdp"), (AxisType.Auto,) * 2)

tx = optax.adamw(1e-3)
tx = sl.sparseloco(tx, 10, "data", param_specs=SPECS)  # added


def loss(params: dict, x: jax.Array) -> jax.Array:
    return jnp.mean((x @ (params["kernel"] - TEACHER)) ** 2)


def init(key: jax.Array) -> tuple:
    params = {"kernel": jax.random.normal(key, (128, 64)) / 100}
    params = jax.lax.with_sharding_constraint(params, SPECS)
    return params, tx.init(params)


def step(params: dict, state: optax.OptState, batch: jax.Array) -> tuple:
    updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
    return optax.apply_updates(params, updates), state


init, step = (sl.replicate(f, mesh, "data") for f in (init, step))  # added
step = jax.jit(step)

with jax.set_mesh(mesh):
    params, state = jax.jit(init)(jax.random.key(1))
    for number in range(600):
        batch = jax.device_put(jax.random.normal(jax.random.key(number), (128, 128)), P("data"))
        batch = batch.reshape(2, -1, 128)  # added
        params, state = jax.block_until_ready(step(params, state, batch))
    compiled = step.lower(params, state, batch).compile()
    params = jax.tree.map(lambda x: x[0], sl.synced_params(state))  # added

final_loss = loss(params, jax.random.normal(jax.random.key(600), (128, 128)))
print(f"The loss fell from about 1 to {final_loss:.4f}")
