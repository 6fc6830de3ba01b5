"""An optax loop on four replicas. One line makes it SparseLoCo."""

import jax
import jax.numpy as jnp
import optax

import sparseloco_jax as sl

REPLICAS, STEPS = 4, 600
TEACHER = jax.random.normal(jax.random.key(0), (64, 64)) / 8

tx = sl.sparseloco(optax.adamw(1e-3), sync_every=15, axis_name="replica")  # Was: optax.adamw(1e-3)


def loss(params: jax.Array, key: jax.Array) -> jax.Array:
    x = jax.random.normal(key, (32, 64))
    return jnp.mean((x @ params - x @ TEACHER) ** 2)


def step(params: jax.Array, state: optax.OptState, key: jax.Array) -> tuple:
    updates, state = tx.update(jax.grad(loss)(params, key), state, params)
    return optax.apply_updates(params, updates), state


# Here `vmap` makes the replicas. On several devices, `jax.shard_map` does.
train_step = jax.jit(jax.vmap(step, axis_name="replica"), donate_argnums=(0, 1))
params = jnp.zeros((REPLICAS, 64, 64))
state = jax.vmap(tx.init)(params)
for seed in range(1, STEPS + 1):
    keys = jax.random.split(jax.random.key(seed), REPLICAS)
    params, state = train_step(params, state, keys)

final_loss = loss(sl.synced_params(state)[0], jax.random.key(2))
print(f"The loss fell from about 1 to {final_loss:.4f}")
