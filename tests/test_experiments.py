import json
import math
import multiprocessing
import sys
import time
from functools import partial

import numpy as np
import pytest

from scripts.experiments import design, tables, tuning
from scripts.experiments.__main__ import main
from scripts.experiments.cosines import cosines
from scripts.experiments.runs import Runs
from scripts.experiments.workers import run_all
from sparseloco_jax import settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.collective import Collective
from sparseloco_jax.training.methods import Rates
from sparseloco_jax.training.presets import load_config
from tests import restatement
from tests.training import tiny

SCALE = load_config(str(design.FOLDER / "scale.toml"))
RESULTS = design.FOLDER.parents[1] / "results" / "scale"


@pytest.mark.parametrize("name", design.names())
def test_every_row_is_tuned_off_its_seeds_and_sees_the_same_tokens(name):
    experiment, seen = design.load(name), []

    def measure(config, _):
        seen.append(config)
        return {"val_loss": 1 + abs(config.inner.learning_rate - 0.012) + config.seed}

    for row in experiment.rows:
        seen.clear()
        outcome = design.outcome(experiment, row, SCALE, measure)
        assert outcome.config.inner.learning_rate == 0.012
        assert [config.seed for config in seen] == [design.TUNING_SEED] * 6 + experiment.seeds
        assert {c.steps * c.replicas * c.data.batch_size for c in seen} == {1500 * 40}


@pytest.mark.parametrize("best", [(1, 1), (2, 1.5), (0.5, 0.667), (4, 1), (1, 0.445), (8, None)])
def test_tuning_finds_rates_on_any_side_of_its_start_in_six_distinct_trials(best):
    tried = []

    def loss(rates):
        tried.append(rates)
        return sum(math.log(a / b) ** 2 for a, b in zip(rates, best, strict=True) if b)

    assert tuning.tuned(Rates(1, best[1] and 1), loss) == best
    assert len(set(tried)) == len(tried) == 6


def test_tuning_leaves_a_start_that_diverges():
    found = tuning.tuned(Rates(1, None), lambda r: math.inf if r.inner > 0.2 else 1 - r.inner)
    assert found.inner == 0.125


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('seeds = [100]\n[[row]]\nname = "a"', "kept for tuning"),
        ('seeds = [0]\n[[row]]\nname = "a"\nlike = "a"', "no tuned row"),
        ('seeds = [0]\n[[row]]\nname = "a"\ntrials = 7', "not an experiment"),
    ],
)
def test_an_unfair_experiment_is_refused(tmp_path, text, cause):
    (tmp_path / "unfair.toml").write_text(f'question = "?"\n{text}')
    with pytest.raises(UserError, match=cause):
        design.load(str(tmp_path / "unfair.toml"))


def test_a_scale_leaves_out_only_the_rows_that_cannot_share_its_sequences():
    scale = load_config("llama-512m")
    for name in design.names():
        experiment = design.load(name)
        kept = design.fitting(experiment, scale).rows
        assert [r for r in experiment.rows if r.set.get("replicas") != 20] == kept


def test_a_table_shows_spreads_paired_differences_and_rates_at_the_edge():
    rows = [design.Row("a", {}), design.Row("b", {"sync_every": 30})]
    experiment = design.Experiment("two", "?", [0, 1, 2], rows)

    def measure(config, _):
        distance = abs(config.outer.learning_rate - 1) - config.inner.learning_rate
        loss = config.seed + config.sync_every if config.seed < 3 else distance
        return {"val_loss": loss, "bytes_sent": 2000, "cosines": {}}

    outcomes = [design.outcome(experiment, row, SCALE, measure) for row in rows]
    line = "| b | 0.048† | 1 | 3 | 2.0 kB | 31.000 ± 1.000 | +15.000 ± 0.000 from a |"
    assert line in tables.page(experiment, outcomes)


@pytest.mark.parametrize("name", design.names())
def test_the_published_tables_are_those_of_the_stored_runs(name):
    experiment, runs = design.load(name), Runs(RESULTS / "runs", None)
    outcomes = [design.outcome(experiment, row, SCALE, runs.stored) for row in experiment.rows]
    assert all(len(outcome.results) == len(experiment.seeds) for outcome in outcomes)
    assert tables.page(experiment, outcomes) == (RESULTS / f"{name}.md").read_text("utf-8")


def test_the_half_bytes_preset_is_the_quickstart_with_the_retested_settings():
    row = design.load("half-the-bytes-retested").rows[-1]
    changes = {**row.set, "out": "runs/half-bytes"}
    assert load_config("half-bytes") == settings.updated(load_config("quickstart"), changes)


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


def test_an_experiment_trains_as_the_trainer_does_and_only_once(tmp_path, monkeypatch):
    scale = settings.updated(load_config(tiny.SETTINGS), {"replicas": 8})
    monkeypatch.setattr("scripts.experiments.__main__.load_config", lambda _: scale)
    monkeypatch.setattr(tuning, "TRIALS", 1)
    text = 'question = "?"\nseeds = [0]\n[[row]]\nname = "ours"\ncosines = true'
    (tmp_path / "one.toml").write_text(text)

    def run():
        main((str(tmp_path / "one.toml"),), "tiny", (tiny.TEXT,), tmp_path, tmp_path / "work")
        return (tmp_path / "tiny" / "one.md").read_text()

    table = run()
    results = [json.loads(path.read_text()) for path in (tmp_path / "tiny" / "runs").iterdir()]
    (reported,) = (result for result in results if result["cosines"])
    assert f"| {reported['val_loss']:.3f} |" in table
    assert len(reported["cosines"]["cosine_error"]) == 8
    assert (tmp_path / "tiny" / "one.png").stat().st_size > 1000

    tiny.train(tmp_path / "plain", "--replicas", 8)
    plain = tiny.metrics(tmp_path / "plain")[-1]["val_loss"]
    assert reported["val_loss"] == pytest.approx(plain, abs=2e-3)

    monkeypatch.setattr(Collective, "round", None)
    assert run() == table
    with pytest.raises(UserError, match="runs on other text"):
        main((str(tmp_path / "one.toml"),), "tiny", (__file__,), tmp_path, tmp_path / "work")
