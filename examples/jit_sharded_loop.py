"""A loop sharded by `jit` alone, with a leading replica axis on its state, as MaxText's is.

Only the outer step goes into a `shard_map`. Left to `jit`, the compiler would move the dense error
buffers between the replicas.

JAX_NUM_CPU_DEVICES=4 python examples/jit_sharded_loop.py
"""

import functools

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl

REPLICAS, ROUNDS, H = 2, 60, 10
SPEC = P("fsdp")
TEACHER = jax.random.normal(jax.random.key(0), (128, 64)) / 128**0.5
mesh = jax.make_mesh((REPLICAS, 2), ("replica", "fsdp"), (AxisType.Auto,) * 2)

inner = optax.adamw(1e-3)
compress = sl.error_feedback(optax.chain(sl.chunked_top_k(), sl.quantize()))
exchange = sl.per_shard(optax.chain(compress, sl.all_gather_average("replica")), SPEC)


@jax.shard_map(in_specs=P("replica"), out_specs=(P(), P("replica")), axis_names={"replica"})
def average(deltas: jax.Array, states: optax.OptState) -> tuple:
    """In place of `deltas.mean(axis=0)`."""
    mean, state = exchange.update(*jax.tree.map(lambda x: x[0], (deltas, states)))
    return mean, jax.tree.map(lambda x: x[None], state)


def loss(params: jax.Array, key: jax.Array) -> jax.Array:
    x = jax.random.normal(key, (64, 128))
    return jnp.mean((x @ (params - TEACHER)) ** 2)


@functools.partial(jax.vmap, in_axes=(None, 0, 0), spmd_axis_name="replica")
def inner_steps(anchor: jax.Array, state: optax.OptState, keys: jax.Array) -> tuple:
    def step(carry: tuple, key: jax.Array) -> tuple:
        params = jax.lax.with_sharding_constraint(carry[0], SPEC)
        updates, state = inner.update(jax.grad(loss)(params, key), carry[1], params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (anchor, state), keys)[0]


@jax.jit
def train(anchor: jax.Array, keys: jax.Array) -> jax.Array:
    def one_round(carry: tuple, keys: jax.Array) -> tuple:
        anchor, inner_states, errors = carry
        params, inner_states = inner_steps(anchor, inner_states, keys)
        delta, errors = average(anchor[None] - params, errors)
        return (anchor - delta, inner_states, errors), None

    copies = jnp.stack([anchor] * REPLICAS)
    states = jax.vmap(inner.init)(copies), jax.vmap(exchange.init)(copies)
    return jax.lax.scan(one_round, (anchor, *states), keys)[0][0]


with jax.set_mesh(mesh):
    anchor = jax.device_put(jnp.zeros((128, 64)), SPEC)
    keys = jax.random.split(jax.random.key(1), (ROUNDS, REPLICAS, H))
    keys = jax.device_put(keys, P(None, "replica"))
    compiled = train.lower(anchor, keys).compile()
    anchor = jax.device_get(compiled(anchor, keys))

final_loss = loss(anchor, jax.random.key(2))
print(f"The loss fell from about 1 to {final_loss:.4f}")
