"""diloco_loop.py, with only its outer step changed to SparseLoCo's."""

import jax
import jax.numpy as jnp
import optax

import sparseloco_jax as sl

REPLICAS, ROUNDS, H = 4, 30, 15
TEACHER = jax.random.normal(jax.random.key(0), (64, 64)) / 8

inner = optax.adamw(1e-3)
compress = sl.error_feedback(optax.chain(sl.chunked_top_k(k=128), sl.quantize(bits=2)))
outer = optax.chain(compress, sl.all_gather_average("replica"), optax.sgd(1.0))


def loss(params: jax.Array, key: jax.Array) -> jax.Array:
    x = jax.random.normal(key, (32, 64))
    return jnp.mean((x @ params - x @ TEACHER) ** 2)


def inner_step(carry: tuple, key: jax.Array) -> tuple:
    params, state = carry
    updates, state = inner.update(jax.grad(loss)(params, key), state, params)
    return (optax.apply_updates(params, updates), state), None


def one_round(carry: tuple, keys: jax.Array) -> tuple:
    anchor, inner_state, outer_state = carry
    (params, inner_state), _ = jax.lax.scan(inner_step, (anchor, inner_state), keys)
    delta = anchor - params
    updates, outer_state = outer.update(delta, outer_state)
    return (optax.apply_updates(anchor, updates), inner_state, outer_state), None


def replica(keys: jax.Array) -> jax.Array:
    anchor = jnp.zeros((64, 64))
    return jax.lax.scan(one_round, (anchor, inner.init(anchor), outer.init(anchor)), keys)[0][0]


keys = jax.random.split(jax.random.key(1), (REPLICAS, ROUNDS, H))
anchors = jax.jit(jax.vmap(replica, axis_name="replica"))(keys)
final_loss = loss(anchors[0], jax.random.key(2))
print(f"The loss fell from about 1 to {final_loss:.4f}")
