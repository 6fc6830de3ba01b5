"""Your own model, sharded within each replica. Each device compresses its own shard.

JAX_NUM_CPU_DEVICES=4 python examples/sharded_model.py
"""

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl

REPLICAS, STEPS = 2, 150
SPECS = {"up": P(None, "fsdp"), "down": P("fsdp")}  # Of one replica.
mesh = jax.make_mesh((REPLICAS, 2), ("replica", "fsdp"), (AxisType.Auto,) * 2)

inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))
tx = sl.sparseloco(inner, sync_every=5, axis_name="replica", param_specs=SPECS)


def loss(params: dict, key: jax.Array) -> jax.Array:
    x = jax.random.normal(key, (64, 64))
    return jnp.mean((jnp.tanh(x @ params["up"]) @ params["down"] - x[:, ::-1]) ** 2)


def step(carry: tuple, key: jax.Array) -> tuple:
    params, state = carry
    updates, state = tx.update(jax.grad(loss)(params, key), state, params)
    params = jax.lax.with_sharding_constraint(optax.apply_updates(params, updates), SPECS)
    return (params, state), None


# Only "replica" is manual, so the model and the clipping see whole arrays.
@jax.jit
@jax.shard_map(in_specs=(P(), P("replica")), out_specs=P("replica"), axis_names={"replica"})
def train(params: dict, keys: jax.Array) -> dict:
    params = jax.lax.pcast(params, "replica", to="varying")  # Each replica's own copy.
    (_, state), _ = jax.lax.scan(step, (params, tx.init(params)), keys[0])
    return jax.tree.map(lambda x: x[None], sl.synced_params(state))


with jax.set_mesh(mesh):
    up = jax.random.normal(jax.random.key(0), (64, 256)) / 16
    params = jax.device_put({"up": up, "down": jnp.zeros((256, 64))}, SPECS)
    keys = jax.device_put(jax.random.split(jax.random.key(1), (REPLICAS, STEPS)), P("replica"))
    compiled = train.lower(params, keys).compile()
    anchor = jax.tree.map(lambda x: x[0], jax.device_get(compiled(params, keys)))

final_loss = loss(anchor, jax.random.key(2))
print(f"The loss fell from about 1 to {final_loss:.4f}")
