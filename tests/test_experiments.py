import contextlib
import dataclasses
import json
import math
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.linalg import norm

from scripts.experiments import design, tables, tuning
from scripts.experiments.__main__ import main
from scripts.experiments.cosines import cosines
from scripts.experiments.late import Late
from scripts.experiments.native.replicas import Replicas, check
from scripts.experiments.runs import Runs
from scripts.experiments.store import VERSION, Job, Store
from scripts.experiments.workers import run_all
from sparseloco_jax import data, models, settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.batches import HeldOut
from sparseloco_jax.training.collective import Collective
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import build_mesh
from sparseloco_jax.training.methods import build_method
from sparseloco_jax.training.origin import resolved
from sparseloco_jax.training.presets import load_config
from sparseloco_jax.training.transport import Run
from tests import restatement
from tests.training import tiny

SCALE = design.load_scale("bed")
RESULTS = design.FOLDER.parents[1] / "results"
INNER, OUTER, STRIDE, MOMENTUM, DECAY, AHEAD = tuning.LADDERS


def test_a_row_is_tuned_off_its_seeds_in_all_that_it_has_and_does_not_hold():
    def searched(**row):
        experiment, seen = design.Experiment("one", "?", (design.Row("a", **row),)), []

        def measure(job):
            seen.append(dict(settings.flatten(job.config)))
            return {"val_loss": 1}

        design.outcome(experiment, experiment.rows[0], SCALE, measure)
        assert [run["seed"] for run in seen] == [100] * (len(seen) - 3) + [0, 1, 2]
        return {name for name in tuning.LADDERS if len({run[name] for run in seen}) > 1}

    assert searched() == {INNER, STRIDE, DECAY, AHEAD}
    assert searched(hold=(STRIDE,)) == {INNER, DECAY, AHEAD}
    assert searched(set={"outer": {"learning_rate": 1}}) == {INNER, OUTER, DECAY}
    assert searched(set={"method": "diloco"}) == {INNER, OUTER, MOMENTUM}
    assert searched(set={"method": "ddp"}) == {INNER}


def test_a_row_can_skip_the_search_or_the_seeds():
    def seeds(**row):
        experiment, seen = design.Experiment("one", "?", (design.Row("a", **row),)), set()

        def measure(job):
            seen.add(job.config.seed)
            return {"val_loss": 1.5, "bytes_sent": 1}

        outcome = design.outcome(experiment, experiment.rows[0], SCALE, measure)
        return seen, "1.500 in tuning" in tables.page(experiment, [outcome])

    assert seeds(measure=False) == ({100}, True)
    assert seeds(hold=(INNER, STRIDE, DECAY, AHEAD)) == ({0, 1, 2}, False)


@pytest.mark.parametrize("best", [(0.0033, 1, 0.85), (0.00015, 5, 0.3), (0.1, 0.25, 1)])
def test_a_search_widens_until_it_is_worse_on_both_sides(best):
    tried, best = [], dict(zip((INNER, OUTER, DECAY), best, strict=True))

    def loss(point):
        tried.append(point)
        return sum(abs(math.log((point[name] + 1e-9) / best[name])) for name in best)

    assert tuning.tuned({INNER: 0.003, OUTER: 1, DECAY: 0.95}, loss) == best
    for name, value in best.items():
        assert min(point[name] for point in tried) < value
        assert max(point[name] for point in tried) > value or (name, value) == (DECAY, 1)


def test_a_search_returns_to_a_setting_whose_best_value_has_moved():
    def loss(point):
        inner, outer = math.log(point[INNER] / 0.001), math.log(point[OUTER] / 4)
        return (inner + outer / 2) ** 2 + outer**2

    found = tuning.tuned({INNER: 0.001, OUTER: 1}, loss)
    assert loss(found) < 0.2 < loss(found | {INNER: 0.0022})


def test_a_search_leaves_a_start_that_diverges():
    found = tuning.tuned({INNER: 1}, lambda p: math.inf if p[INNER] > 0.2 else 1 - p[INNER])
    assert found == {INNER: 0.15}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('seeds = [100]\n[[row]]\nname = "a"', "kept for tuning"),
        ('seeds = [1, 1]\n[[row]]\nname = "a"', "twice"),
        ('[[row]]\nname = "a"\nlike = "a"', "no tuned row"),
        ('[[row]]\nname = "a"\nagainst = ["a", "b"]', "against 'b'"),
        ('[[row]]\nname = "a"\nhold = "seed"', "can hold"),
        ('[[row]]\nname = "a"\ntrials = 7', "not an experiment"),
        ('[[row]]\nname = "a"\nlate = "6"', "must be an integer"),
        ('[[row]]\nname = "a"\nlate = 16', "from 0 to sync_every"),
        ('[[row]]\nname = "a"\nset.steps = 3000', "from the scale"),
        ("", "lacks a 'row'"),
    ],
)
def test_a_faulty_or_unfair_experiment_is_refused(tmp_path, text, cause):
    (tmp_path / "unfair.toml").write_text(f'question = "?"\n{text}')
    with pytest.raises(UserError, match=cause):
        design.fitting(design.load(str(tmp_path / "unfair.toml")), SCALE)


def test_a_scale_leaves_out_only_the_rows_that_cannot_share_its_sequences():
    rows = tuple(design.Row(str(n), {"replicas": n}) for n in (2, 8, 20))
    experiment, scale = design.Experiment("replicas", "?", rows), load_config("llama-512m")
    kept = [design.row_config(row, scale) for row in design.fitting(experiment, scale).rows]
    assert {(c.replicas, c.data.batch_size) for c in kept} == {(2, 1024), (8, 256)}
    assert len(kept) == 2


def test_a_table_pairs_seeds_with_the_better_rival():
    rows = [design.Row(name, {"sync_every": h}) for h, name in enumerate("ab", 1)]
    rows.append(design.Row("c", {"sync_every": 3}, against=("a", "b")))
    experiment = design.Experiment("three", "?", tuple(rows), (0, 1, 2), tune=False)
    losses = {1: [9, 9, 9], 2: [1, 2, 3], 3: [2, 4, 6]}

    def measure(job):
        return {"val_loss": losses[job.config.sync_every][job.config.seed], "bytes_sent": 2000}

    page = tables.page(experiment, [design.outcome(experiment, r, SCALE, measure) for r in rows])
    # t = 2√3, and with two degrees of freedom p = 1 − t / √(2 + t²).
    assert "| 2.0 kB | 4.000 ± 2.000 | +2.000 ± 1.000 from b | 0.074 |" in page


@pytest.mark.parametrize("name", design.names())
def test_a_published_page_is_that_of_its_own_file_and_uses_all_of_it(name, tmp_path):
    experiment = design.load(name)
    scale = settings.updated(design.load_scale(experiment.scale), experiment.set)
    path = RESULTS / experiment.scale / f"{name}.jsonl"
    assert design.fitting(experiment, scale) == experiment
    store = Store(tmp_path / path.name)
    store.path.write_bytes(path.read_bytes())
    outcomes = design.stored(experiment, scale, store)
    assert tables.page(experiment, outcomes) == path.with_suffix(".md").read_text("utf-8")
    assert {json.dumps(run) for o in outcomes for run in o.runs} == set(
        map(json.dumps, store.all().values())
    )


def test_workers_add_to_one_file_and_lose_nothing(tmp_path):
    store = Store(tmp_path / "one.jsonl")
    jobs = [Job(dataclasses.replace(SCALE, seed=seed)) for seed in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(store.add, ([{"version": VERSION, "settings": j.settings}] for j in jobs)))
    assert set(Store(tmp_path / "other.jsonl").all()) == {job.key for job in jobs}
    store.path.write_text('{"version": 3}')
    with pytest.raises(UserError, match=r"one\.jsonl is not a file of runs: its version is 3"):
        store.add([])


def test_a_worker_that_fails_stops_the_others():
    with pytest.raises(SystemExit) as stop:
        run_all([partial(time.sleep, 3600), partial(sys.exit, 3)], workers=2)
    assert stop.value.code == 3
    assert not multiprocessing.active_children()


def test_cosines_match_numpy():
    local = np.random.default_rng(0).normal(size=(3, 64, 64)).astype(np.float32)
    overall = local.mean(0) / np.linalg.norm(local.mean(0))
    sparse = [restatement.top_k(x) for x in local]
    found = cosines(local, None)
    expected = np.mean([np.vdot(x, overall) / np.linalg.norm(x) for x in sparse])
    assert found["cosine_local_top_k"] == pytest.approx(expected, abs=1e-5)
    assert found["cosine_local_averaged"] == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("fragments", [1, 2])
def test_a_late_result_loses_no_step_and_counts_none_twice(tmp_path, fragments):
    def loss(connect, rate):
        out = tempfile.mkdtemp(dir=tmp_path)
        changes = {"method": "diloco", "outer": {"momentum": 0, "learning_rate": rate}}
        changes |= {"replicas": 1, "fragments": fragments, "out": out, "steps": 11}
        changes["data"] = {"path": tiny.TEXT}
        config = resolved(settings.updated(load_config(tiny.SETTINGS), changes))
        engine = Engine(config, build_mesh(config, jax.devices()[:1]))
        run = Run(config, data.open_corpus(config.data), engine, int)
        with contextlib.closing(connect(run)) as transport:
            while not transport.finished:
                transport.round()
        return HeldOut(run.corpus, engine).metrics(transport.anchor)["val_loss"]

    # A lone replica that sends everything gets its own weights back, however late.
    assert loss(partial(Late, late=2), 1) == pytest.approx(loss(Collective, 1), abs=1e-4)
    prompt = loss(Collective, 0.5)
    assert loss(partial(Late, late=0), 0.5) == pytest.approx(prompt, abs=1e-4)
    assert abs(loss(partial(Late, late=2), 0.5) - prompt) > 1e-3


@pytest.mark.slow
def test_an_experiment_trains_as_the_trainer_does_and_only_once(tmp_path, monkeypatch):
    scale = settings.updated(load_config(tiny.SETTINGS), {"replicas": 8})
    monkeypatch.setattr(design, "load_scale", lambda _: scale)
    text = 'question = "?"\ntune = false\nseeds = [0]\n[[row]]\nname = "ours"\ncosines = true'
    (tmp_path / "one.toml").write_text(text)
    names, store = (str(tmp_path / "one.toml"),), Store(tmp_path / "bed" / "one.jsonl")

    def run(text=tiny.TEXT, **flags):
        main(names, None, (text,), tmp_path, tmp_path / "work", **flags)
        return store.path.with_suffix(".md").read_text("utf-8")

    table = run()
    (reported,) = store.all().values()
    assert f"| {reported['val_loss']:.3f} |" in table
    assert len(reported["cosines"]["cosine_error"]) == 8
    assert store.path.with_suffix(".png").stat().st_size > 1000

    tiny.train(tmp_path / "plain", "--replicas", 8)
    plain = tiny.metrics(tmp_path / "plain")[-1]["val_loss"]
    assert reported["val_loss"] == pytest.approx(plain, abs=2e-3)

    monkeypatch.setattr(Collective, "round", None)
    store.add([reported | {"settings": {"seed": 7}}])
    assert (run(), len(store.all())) == (table, 2)
    assert (run(prune=True), list(store.all().values())) == (table, [reported])
    with pytest.raises(UserError, match="runs on other text"):
        run(__file__)


@pytest.mark.slow
@pytest.mark.xdist_group("native")
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_native_steps_are_the_trainers_in_bfloat16(optimizer):
    config = settings.updated(SCALE, {"inner": {"optimizer": optimizer, "warmup_steps": 2}})
    tokens = np.random.default_rng(0).integers(0, 256, (1, 3, 7, 33), np.uint8)
    params, tx = models.init_params(config.model, jax.random.key(0)), build_method(config).inner
    start, tree = ravel_pytree(params)
    native = Replicas(config, np.asarray(start), tokens)

    @jax.jit
    def step(params, state, tokens):
        loss, grads = jax.value_and_grad(partial(models.loss, config.model))(params, tokens)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, grads

    def worst(flat, expected):
        gaps = jax.tree.map(lambda a, b: norm(a - b) / norm(b), tree(flat), expected)
        return max(jax.tree.leaves(gaps))

    moved, state, loss, grads = step(params, tx.init(params), tokens[0, 0])
    assert native.loss(start, tokens[0, 0]) == pytest.approx(float(loss), abs=2e-3)
    assert worst(native.gradients(0)[0], grads) < 0.02
    for batch in tokens[0, 1:]:
        moved, state, *_ = step(moved, state, batch)
    native.steps(0, 3)
    # Adam's first steps are near a gradient's sign, which rounding flips where that is small.
    assert worst(native.weights[0] - start, optax.tree.sub(moved, params)) < 0.15


@pytest.mark.parametrize(
    "changes",
    [{"model": {"tie_embeddings": True}}, {"data": {"isolate_documents": True}}, {"steps": 16}],
)
def test_the_native_steps_refuse_what_they_cannot_do(changes):
    check(SCALE)
    with pytest.raises(UserError, match="--no-native"):
        check(settings.updated(SCALE, changes))


@pytest.mark.slow
@pytest.mark.xdist_group("native")
def test_a_native_run_ends_where_the_trainers_does(tmp_path):
    changes = {"method": "diloco", "steps": 30, "data": {"path": tiny.TEXT, "batch_size": 2}}
    changes |= {"log": {"eval_sequences": 6}, "mesh": {"cpu_devices": None}}
    config = resolved(settings.updated(SCALE, changes))
    runs = Runs(Store(tmp_path / "one.jsonl"), tmp_path)
    ours, trainers = (runs.measured(Job(config, native=native)) for native in (True, False))
    assert ours["bytes_sent"] == trainers["bytes_sent"]
    assert ours["val_loss"] == pytest.approx(trainers["val_loss"], abs=0.01)
    assert ours["val_loss"] < 4
