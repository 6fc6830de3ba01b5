import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparseloco_jax as sl
from sparseloco_jax.compress import codes
from sparseloco_jax.compress.codes.interface import Code


class Signs(Code):
    """A sign for each value, and for each chunk the largest power of two in it."""

    levels = 1

    def fit(self, values):
        exponent = jnp.abs(values).max(-1, keepdims=True).view(jnp.uint32) >> 23
        return (values < 0).astype(jnp.uint8), exponent.astype(jnp.uint16)

    def decode(self, codes, fitted):
        power = (fitted.astype(jnp.uint32) << 23).view(jnp.float32)
        return jnp.where(codes == 1, -power, power)

    def fault(self, levels_NxL):
        return "A level is not finite." if levels_NxL.max() > 254 else None


def test_a_new_code_takes_one_class_and_one_line(monkeypatch):
    monkeypatch.setitem(codes.CODES, "signs", Signs)
    x, sent = np.float32([[1, -5], [3, 2]]), np.float32([[0, -4], [4, 0]])
    sender = sl.error_feedback(optax.chain(sl.chunked_top_k(2, 4), sl.quantize(1, "signs")))
    payload, state = sender.update(x, sender.init(x))
    np.testing.assert_array_equal(state.error, x - sent)
    np.testing.assert_array_equal(sl.all_gather_average(None).update(payload, ())[0], sent)

    back = sl.wire.loads(sl.wire.dumps(payload), like=payload)
    np.testing.assert_array_equal(sl.decode(back), sent)
    (kept,) = back.regions
    assert back.format.coder.decode_on_host(kept.values, kept.levels).tolist() == [[-4, 4]]
    kept.levels[:] = 255
    with pytest.raises(sl.wire.WireError, match="not finite"):
        sl.wire.dumps(back)


@pytest.mark.parametrize(
    ("name", "bits"), [("lloyd", 2), ("lloyd", 5), ("published", 3), ("bfloat16", 16)]
)
def test_the_host_decodes_the_same_bits(name, bits):
    code = codes.CODES[name](bits)
    values = np.random.default_rng(0).standard_normal(40 if code.table else (2, 20), np.float32)
    fitted = jax.device_get(jax.jit(code.fit)(values))
    np.testing.assert_array_equal(code.decode_on_host(*fitted), jax.jit(code.decode)(*fitted))


@pytest.mark.parametrize("step", [optax.scale(-1), optax.sgd(lambda _: 2.0)])
def test_scaled_payloads_are_refused_in_a_bare_chain(step):
    tx = optax.chain(sl.chunked_top_k(2, 4), step, sl.all_gather_average(None))
    with pytest.raises(TypeError, match="directly after the compressor"):
        jax.eval_shape(lambda x: tx.update(x, tx.init(x)), jnp.ones((2, 2)))


@pytest.mark.parametrize(
    "carry",
    [
        jax.jit(lambda p: p),
        lambda p: jax.lax.cond(True, lambda: p, lambda: p),
        lambda p: jax.lax.scan(lambda p, _: (p, None), p, length=2)[0],
        lambda p: jax.tree.map(lambda x: x[0], jax.vmap(lambda: p, axis_size=2)()),
        lambda p: optax.masked(optax.identity(), True).update(p, optax.MaskedState(()))[0],
    ],
    ids=["jit", "cond", "scan", "vmap", "masked"],
)
def test_payloads_may_be_carried_to_the_gather(carry):
    def average(x):
        payload, _ = sl.chunked_top_k(1, 4).update(x, ())
        return sl.all_gather_average(None).update(carry(payload), ())[0]

    assert jax.eval_shape(average, jnp.eye(2)).shape == (2, 2)
