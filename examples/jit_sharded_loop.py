"""A loop sharded by `jit` alone, with a leading replica axis on its state, as MaxText's is.

Only the outer step changes: `sl.stacked` takes the place of the mean over that axis.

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
exchange = sl.stacked(exchange, mesh, "replica")


def loss(params: jax.Array, key: jax.Array) -> jax.Array:
    x = jax.random.normal(key, (64, 128))
    return jnp.mean((x @ (params - TEACHER)) ** 2)


@functools.partial(jax.vmap, spmd_axis_name="replica")
def inner_steps(start: jax.Array, state: optax.OptState, keys: jax.Array) -> tuple:
    def step(carry: tuple, key: jax.Array) -> tuple:
        params = jax.lax.with_sharding_constraint(carry[0], SPEC)
        updates, state = inner.update(jax.grad(loss)(params, key), carry[1], params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (start, state), keys)[0]


@jax.jit
def train(anchors: jax.Array, keys: jax.Array) -> jax.Array:
    def one_round(carry: tuple, keys: jax.Array) -> tuple:
        anchors, inner_states, errors = carry
        params, inner_states = inner_steps(anchors, inner_states, keys)
        deltas, errors = exchange.update(anchors - params, errors)
        return (anchors - deltas, inner_states, errors), None

    states = jax.vmap(inner.init)(anchors), exchange.init(anchors)
    return jax.lax.scan(one_round, (anchors, *states), keys)[0][0]


with jax.set_mesh(mesh):
    anchors = jax.device_put(jnp.zeros((REPLICAS, 128, 64)), P("replica", *SPEC))
    keys = jax.random.split(jax.random.key(1), (ROUNDS, REPLICAS, H))
    keys = jax.device_put(keys, P(None, "replica"))
    compiled = train.lower(anchors, keys).compile()
    anchor = jax.device_get(compiled(anchors, keys))[0]

print(f"A replica sent {sl.link_bytes(compiled, mesh, 'replica') // ROUNDS:,} bytes a round")
final_loss = loss(anchor, jax.random.key(2))
print(f"The loss fell from about 1 to {final_loss:.4f}")
