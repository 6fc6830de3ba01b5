"""The compiled round, against the optax transformations and against itself on other meshes."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.fft

import sparseloco_jax as sl
from sparseloco_jax import models, settings
from sparseloco_jax.training.batches import batch_layout
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import build_mesh
from sparseloco_jax.training.methods import build_method
from sparseloco_jax.training.presets import load_config
from sparseloco_jax.training.schedule import schedule
from sparseloco_jax.transforms import rule
from sparseloco_jax.transforms.method import Method
from tests import hlo, restatement
from tests.training import tiny

pytestmark = pytest.mark.xdist_group("engine")

BASE = settings.updated(load_config(tiny.SETTINGS), {"replicas": 4, "model": {"width": 128}})
LEAVES = len(jax.tree.leaves(BASE.trainable.shapes))
TOKENS = np.random.default_rng(0).integers(0, 256, (2, 4, 3, 4, 17), np.int32)
"""[round, replica, step, sequence, position]"""


def build(devices, **changes):
    config = settings.updated(BASE, changes)
    if config.method == "sparseloco":  # As in the library, which does not know how short a run is.
        config = settings.updated(config, {"outer": {"warmup_rounds": rule.warmup_rounds(3)}})
    return Engine(config, build_mesh(config, jax.devices()[:devices]))


def batches(engine, tokens):
    parts = tokens.reshape(*tokens.shape[:2], engine.config.inner.accumulate, -1, 17)
    return models.Batch(
        jax.device_put(parts, batch_layout(engine.config, engine.mesh, 1).tokens.sharding)
    )


def two_rounds(engine):
    """The round's HLO and the last state. Checks that all devices hold the same anchor."""
    state = engine.random_state(0)
    lowered = engine.lowered(batches(engine, TOKENS[0]))
    text = "\n".join(program.compile().as_text() for program in lowered.values())
    for tokens in TOKENS:
        state, _ = engine.round(state, batches(engine, tokens), 3)
        for leaf in jax.tree.leaves(state.anchor):
            copies = {(str(s.index), np.asarray(s.data).tobytes()) for s in leaf.addressable_shards}
            assert len(copies) == len(dict(copies))
    return text, jax.device_get(state)


@functools.cache
def start():
    with jax.core.eval_context():
        return jax.device_get(jax.jit(lambda: models.init_params(BASE.model, jax.random.key(0)))())


gradient = jax.jit(jax.grad(functools.partial(models.loss, BASE.model)))


def decayed(params):
    return jax.tree.map_with_path(lambda path, _: "norm" not in path[-1].key, params)


def adamw():
    adam = optax.adamw(schedule(BASE), 0.9, 0.95, weight_decay=0.1, mask=decayed)
    return optax.chain(optax.clip_by_global_norm(1.0), adam)


def descend(tx, tokens_SxBxT):
    def step(carry, tokens):
        updates, state = tx.update(gradient(carry[0], tokens), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (start(), tx.init(start())), tokens_SxBxT)[0]


def with_optax(tx):
    run = jax.vmap(functools.partial(descend, tx), axis_name="replica")
    _, state = jax.jit(run)(np.concatenate(TOKENS, axis=1))
    return jax.tree.map(lambda x: x[0], sl.synced_params(state))


def assert_moved_alike(anchor, expected, tolerance):
    """Rounding may flip a selection or a sign, so compare the whole move, not each weight."""
    moved = optax.tree.norm(optax.tree.sub(expected, start()))
    assert optax.tree.norm(optax.tree.sub(anchor, expected)) < tolerance * moved


def padding(engine, gather, counted):
    """Devices share out the words of a leaf that is not cut, which may leave each one more."""
    return 4 * gather.shapes[0][1] * engine.ways.devices // engine.config.replicas - counted


@pytest.fixture(scope="module")
def sparse_anchor():
    return with_optax(sl.sparseloco(adamw(), 3, "replica"))


@pytest.mark.parametrize(
    ("devices", "changes"),
    [
        (4, {}),
        (2, {"inner": {"accumulate": 2}, "model": {"remat": True}}),
        (4, {"mesh": {"fsdp": 2}}),
        (8, {"mesh": {"offload": True}}),
    ],
)
def test_every_mesh_trains_as_the_transformation_and_sends_only_payloads(
    sparse_anchor, devices, changes
):
    engine = build(devices, **changes)
    text, state = two_rounds(engine)
    assert_moved_alike(state.anchor, sparse_anchor, 0.05)  # One flipped selection is 0.015.

    groups, fsdp = engine.mesh.devices.shape
    gather = hlo.assert_only_payloads_cross(text, groups, fsdp, scalars=6)
    assert not any("while" in c.name for c in hlo.across_replicas(text, groups, fsdp))
    assert 0 <= padding(engine, gather, engine.exchange_bytes()) <= 4 * LEAVES * (fsdp - 1)


@pytest.mark.parametrize(
    ("devices", "fsdp", "fragments"), [(4, 1, 1), pytest.param(4, 2, 2, marks=pytest.mark.slow)]
)
def test_step_ahead_and_fragments_train_as_the_transformation(devices, fsdp, fragments):
    engine = build(devices, fragments=fragments, outer={"step_ahead": 0.6}, mesh={"fsdp": fsdp})
    text, state = two_rounds(engine)
    tx = sl.sparseloco(adamw(), 3, "replica", step_ahead=0.6, fragments=fragments)
    assert_moved_alike(state.anchor, with_optax(tx), 0.05)
    crossing = [c for c in hlo.across_replicas(text, devices // fsdp, fsdp) if "gather" in c.kind]
    crossing = [c for c in crossing if not hlo.is_of_lengths(c)]
    crossing = sorted({gather.shapes[0]: gather for gather in crossing}.items())
    sent = sorted({engine.exchange_bytes(n) for n in range(fragments)})
    for (_, gather), size in zip(crossing, sent, strict=True):
        assert 0 <= padding(engine, gather, size) <= 4 * LEAVES * (fsdp - 1)


def test_the_end_of_a_run_syncs_every_fragment():
    averaging = {"learning_rate": 1, "momentum": 0}
    engine = build(4, method="diloco", fragments=3, outer=averaging)
    for steps, last in [(3, False), (3, True), (2, True)]:
        tokens = batches(engine, TOKENS[0])
        state, _ = engine.round(engine.random_state(0), tokens, steps, last)
        same = jax.tree.map(lambda w, a: (w == a[None]).all(), state.progress.weights, state.anchor)
        assert jax.tree.all(same) == last


def test_parts_of_a_batch_weigh_as_much_as_their_predictions():
    def loss(params, batch):
        each = (params - batch.tokens[:, 1:].astype(float)) ** 2
        return jnp.where(batch.counted, each, 0).sum() / batch.predictions, {"one": 1.0}

    def loss_of_any(params, batch):
        return loss(params, batch._replace(counted=batch.tokens[:, 1:] < 30))

    config = settings.updated(BASE, {"replicas": 1, "inner": {"accumulate": 2}})
    model = models.Model(256, lambda _: jnp.zeros(()), loss_of_any, lambda _: jax.P(), None, float)
    method = Method(optax.sgd(0.5), optax.identity(), optax.sgd(1.0))
    engine = Engine(config, build_mesh(config, jax.devices()[:1]), model, method)
    tokens = batches(engine, TOKENS[0, :1]).tokens
    counted = np.asarray(tokens[..., 1:] < 30)
    state, totals = engine.round(engine.random_state(0), models.Batch(tokens, counted), 1)
    mean = np.asarray(tokens)[0, 0, ..., 1:][counted[0, 0]].mean()
    assert state.anchor == pytest.approx(mean)
    assert totals["tally"].means()["one"] == pytest.approx(1)
    assert totals["tally"].means()["grad_norm"] == pytest.approx(2 * mean)


def one_replica(config):
    mesh = jax.sharding.Mesh([jax.devices()[:1]], ("replica", "fsdp"))
    return Engine(settings.updated(config, {"replicas": 1}), mesh)


@pytest.mark.parametrize("preset", ["quickstart", "llama-512m"])
def test_presets_send_108_times_less_than_float32(preset):
    engine = one_replica(load_config(preset))
    weights = sum(leaf.size for leaf in jax.tree.leaves(engine.shapes.anchor))
    assert 4 * weights / engine.exchange_bytes() >= 108
    assert preset == "quickstart" or weights == 512_398_848


@pytest.mark.parametrize(("preset", "share"), [("quickstart", 0.5), ("llama-512m", 0.5001)])
def test_half_bytes_sends_half_of_what_the_published_algorithm_does(preset, share):
    """A whole chunk costs exactly half, and a norm's short run a little more."""
    config = load_config(preset)
    half = dataclasses.replace(config, compress=load_config("half-bytes").compress)
    published = settings.updated(config, {"compress": {"scheme": "published"}})
    assert one_replica(half).exchange_bytes() <= share * one_replica(published).exchange_bytes()


def test_half_bytes_is_the_quickstart_with_other_payloads():
    half, whole = (dict(settings.flatten(load_config(n))) for n in ("half-bytes", "quickstart"))
    changed = {name for name in half if half[name] != whole[name]} - {"out"}
    assert changed == {"compress.k", "compress.bits"}


def test_diloco_trains_as_the_transformation():
    _, state = two_rounds(build(2, method="diloco"))
    assert_moved_alike(state.anchor, with_optax(sl.diloco(adamw(), 3, "replica")), 1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"compress": {"selection": "random_k"}},
        {"method": "demo", "compress": {"selection": "random_k"}},
        {"compress": {"selection": "random_k"}, "mesh": {"fsdp": 2}},
        {"compress": {"scheme": "published", "chunk_size": 2**26}, "inner": {"optimizer": "muon"}},
        {"method": "diloco", "compress": {"bits": 8}, "outer": {"local_momentum": True}},
    ],
)
def test_all_methods_keep_one_anchor_with_several_replicas_on_a_device(changes):
    engine = build(2, **changes)
    *_, last = engine.lowered(batches(engine, TOKENS[0])).values()
    assert jax.tree.map(jnp.shape, last.out_info[0]) == jax.tree.map(jnp.shape, engine.shapes)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_ddp_is_one_optimizer_on_all_the_data(optimizer):
    tx = adamw()
    if optimizer == "muon":
        matrices = optax.contrib.MuonDimensionNumbers(1, 2)
        muon = optax.contrib.muon(
            schedule(BASE),
            adam_b2=0.95,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=lambda tree: jax.tree.map(
                lambda x: matrices if x.ndim == 3 else None, tree
            ),
        )
        tx = optax.chain(optax.clip_by_global_norm(1.0), muon)
    inner = {"optimizer": optimizer, "weight_decay": 0.1 if optimizer == "adamw" else 0}
    _, state = two_rounds(build(4, method="ddp", inner=inner))
    everything = TOKENS.transpose(0, 2, 1, 3, 4).reshape(6, 16, 17)
    assert_moved_alike(state.anchor, jax.jit(functools.partial(descend, tx))(everything)[0], 1e-3)


def test_demo_matches_its_restatement():
    def cosines(x, transform):
        out = np.array(x)
        for tile in restatement.tiles(out, 4096):
            tile[...] = transform(tile, norm="ortho")
        return out

    leaves, structure = jax.tree.flatten(start())
    errors = np.zeros((4, len(leaves))).tolist()
    for step, tokens in enumerate(np.concatenate(TOKENS, axis=1).swapaxes(0, 1)):
        rate, sent = np.float32(schedule(BASE)(step)), [[] for _ in leaves]
        for error, batch in zip(errors, tokens, strict=True):
            grads = jax.tree.leaves(jax.device_get(gradient(structure.unflatten(leaves), batch)))
            for i, grad in enumerate(grads):
                error[i] = 0.999 * error[i] + rate * grad
                sent[i].append(restatement.top_k(cosines(error[i], scipy.fft.dctn), 32))
                error[i] -= cosines(sent[i][-1], scipy.fft.idctn)
        signs = [np.sign(cosines(restatement.average(s), scipy.fft.idctn)) for s in sent]
        leaves = [leaf - rate * sign for leaf, sign in zip(leaves, signs, strict=True)]

    _, state = two_rounds(build(4, method="demo", inner={"weight_decay": 0, "clip_norm": 0}))
    assert_moved_alike(state.anchor, structure.unflatten(leaves), 0.05)


@pytest.mark.parametrize("method", ["sparseloco", "ddp"])
def test_one_bad_replica_is_counted_and_harms_nobody(method):
    config, model = settings.updated(BASE, {"method": method}), models.build(BASE.model)

    def loss(params, batch):
        return model.loss(params, batch)[0] * jnp.where(batch.tokens.any(), 1.0, jnp.nan), {}

    mesh, tokens = build_mesh(config, jax.devices()[:4]), TOKENS[0].copy()
    engine = Engine(config, mesh, dataclasses.replace(model, loss=loss))
    tokens[2, 1] = 0
    state, totals = engine.round(engine.random_state(0), batches(engine, tokens), 3)
    assert (totals["tally"].healthy, totals["tally"].finite_steps) == (3, 11)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state, totals)))
    assert (state.anchor["head"] != start()["head"]).any()


@pytest.mark.parametrize("method", ["sparseloco", "ddp"])
def test_losses_are_means_over_the_tokens_that_count(method):
    def loss(params, batch):  # Each prediction costs its target, and has that as its gradient.
        total = jnp.sum(batch.targets * params["w"].sum(), where=batch.counted)
        return total / batch.predictions.clip(1), {}

    config = settings.updated(BASE, {"method": method, "inner": {"accumulate": 2}})
    model = models.Model(256, lambda _: {"w": jnp.array([1.0, 0.0])}, loss)
    chains = build_method(config)._replace(receiver=optax.sgd(1e-9))
    chains = chains._replace(inner=optax.identity() if method == "ddp" else optax.sgd(1e-9))
    engine = Engine(config, build_mesh(config, jax.devices()[:2]), model, chains)
    counted = (
        np.random.default_rng(0).random((4, 3, 4, 16)) < np.c_[[0, 0.1, 0.5, 1]][..., None, None]
    )
    counted[:, 1] = False

    def trained(counted):
        batch = batches(engine, TOKENS[0])._replace(counted=counted.reshape(4, 3, 2, 2, 16))
        state, totals = engine.round(engine.random_state(0), batch, 3)
        return state.anchor["w"][1], totals["tally"].means()

    moved, means = trained(counted)
    targets = TOKENS[0][..., 1:]
    assert means["train_loss"] == pytest.approx(targets[counted].mean(), 1e-5)
    if method == "ddp":
        gradients = [targets[:, step][counted[:, step]].mean() for step in (0, 2)]
        assert moved == pytest.approx(-1e-9 * sum(gradients), 1e-5)
    assert trained(counted & False) == (0, {})


def test_the_schedule_warms_up_and_decays_to_a_tenth():
    rates = [float(schedule(BASE)(step)) / 6e-3 for step in (0, 2, 12, 22)]
    assert rates == pytest.approx([1 / 3, 1, 0.55, 0.1])


def test_the_program_does_not_grow_with_the_layers():
    def operations(layers):
        engine = build(4, model={"layers": layers})
        programs = engine.lowered(batches(engine, TOKENS[0])).values()
        return sum(program.as_text().count("stablehlo.") for program in programs)

    # Both are deep enough that compression loops over bands.
    assert operations(512) <= 1.02 * operations(128)
