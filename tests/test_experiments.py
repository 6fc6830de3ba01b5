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
import pytest

from scripts.experiments import design, tables, tuning
from scripts.experiments.__main__ import main
from scripts.experiments.cosines import cosines
from scripts.experiments.late import Late
from scripts.experiments.store import VERSION, Job, Store
from scripts.experiments.workers import run_all
from sparseloco_jax import data, settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.training import rule
from sparseloco_jax.training.batches import HeldOut
from sparseloco_jax.training.collective import Collective
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import build_mesh
from sparseloco_jax.training.origin import resolved
from sparseloco_jax.training.presets import load_config
from sparseloco_jax.training.transport import Run
from tests import restatement
from tests.training import tiny

SCALE = design.load_scale("wide")
RESULTS = design.FOLDER.parents[1] / "results"
INNER, OUTER, MOMENTUM, DECAY, AHEAD = tuning.LADDERS


def test_a_row_is_tuned_off_its_seeds_in_all_that_it_has_and_does_not_hold():
    def searched(**row):
        experiment, seen = design.Experiment("one", "?", (design.Row("a", **row),)), []

        def measure(job):
            seen.append(dict(settings.flatten(job.config)))
            return {"val_loss": 1}

        design.outcome(experiment, experiment.rows[0], SCALE, measure)
        assert [run["seed"] for run in seen] == [100] * (len(seen) - 5) + [0, 1, 2, 3, 4]
        return {name for name in tuning.LADDERS if len({run[name] for run in seen}) > 1}

    assert searched() == {INNER, OUTER, DECAY}
    assert searched(set={"outer": {"step_ahead": 0.6}}, hold=(OUTER,)) == {INNER, DECAY, AHEAD}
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
    assert seeds(hold=(INNER, OUTER, DECAY)) == ({0, 1, 2, 3, 4}, False)


@pytest.mark.parametrize("best", [(0.0033, 1, 0.85), (0.00015, 5.7, 0.3), (0.1, 0.25, 1)])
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
        ('[[row]]\nname = "a"\nlate = 51', "from 0 to sync_every"),
        ('[[row]]\nname = "a"\nset.steps = 3000', "from the scale"),
        ("", "lacks a 'row'"),
    ],
)
def test_a_faulty_or_unfair_experiment_is_refused(tmp_path, text, cause):
    (tmp_path / "unfair.toml").write_text(f'question = "?"\n{text}')
    with pytest.raises(UserError, match=cause):
        design.fitting(design.load(str(tmp_path / "unfair.toml")), SCALE)


def test_a_scale_leaves_out_only_the_rows_that_cannot_share_its_sequences():
    experiment, scale = design.load("replicas"), load_config("llama-512m")
    kept = [design.row_config(row, scale) for row in design.fitting(experiment, scale).rows]
    assert {(c.replicas, c.data.batch_size) for c in kept} == {(2, 1024), (8, 256)}
    assert len(kept) == len(experiment.rows) - 2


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
    scale, path = design.load_scale(experiment.scale), RESULTS / experiment.scale / f"{name}.jsonl"
    assert design.fitting(experiment, scale) == experiment
    store = Store(tmp_path / path.name)
    store.path.write_bytes(path.read_bytes())
    outcomes = design.stored(experiment, scale, store)
    assert tables.page(experiment, outcomes) == path.with_suffix(".md").read_text("utf-8")
    assert {json.dumps(run) for o in outcomes for run in o.runs} == set(
        map(json.dumps, store.all().values())
    )


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("against-diloco", "Ours, H = 15"),
        ("rule", "H = 50"),
        ("rule", "H = 100"),
        ("twenty-replicas", "No step ahead"),
        ("twenty-replicas", "No step ahead, H = 15"),
    ],
)
def test_the_trainers_decay_is_the_one_that_the_search_found(name, row):
    experiment = design.load(name)
    store = Store(RESULTS / experiment.scale / f"{name}.jsonl")
    outcomes = design.stored(experiment, design.load_scale(experiment.scale), store)
    [best] = [outcome.config for outcome in outcomes if outcome.row.name == row]
    assert best.outer.learning_rate == 1
    assert rule.feedback(best).decay == best.compress.decay


def test_the_half_bytes_preset_sends_what_was_measured():
    row, preset = design.load("fewer-bytes").rows[1], load_config("half-bytes").compress
    measured = design.row_config(row, design.load_scale("wide")).compress
    assert preset == dataclasses.replace(measured, decay=None)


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
    names, store = (str(tmp_path / "one.toml"),), Store(tmp_path / "wide" / "one.jsonl")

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
