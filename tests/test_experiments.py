import json

import numpy as np
import pytest

from scripts.experiments import design, draw
from scripts.experiments.__main__ import main
from scripts.experiments.cosines import cosines
from sparseloco_jax.errors import UserError
from sparseloco_jax.training import settings
from sparseloco_jax.training.collective import Collective
from sparseloco_jax.training.methods import build_method
from sparseloco_jax.training.presets import load_config
from tests import restatement
from tests.training import tiny

SCALE = load_config(str(design.FOLDER / "scale.toml"))


@pytest.mark.parametrize("name", design.names())
def test_every_row_is_tuned_off_its_seeds_and_sees_the_same_tokens(name):
    experiment, seen = design.load(name), []

    def measure(config, _):
        build_method(config)
        seen.append(config)
        best_at_the_scales_rate = abs(config.inner.learning_rate - 6e-3)
        return {"val_loss": 1 + best_at_the_scales_rate + config.seed, "bytes_sent": 1000}

    outcomes = design.outcomes(experiment, SCALE, measure)
    assert {outcome.config.inner.learning_rate for outcome in outcomes} == {6e-3}
    assert {c.steps * c.replicas * c.data.batch_size for c in seen} == {1500 * 40}
    tuned = sum(row.like is None for row in experiment.rows)
    assert sum(config.seed not in experiment.seeds for config in seen) == 6 * tuned
    summary = "2.000 ± 1.000 | 3" if len(experiment.seeds) == 3 else "1.000 | 1"
    assert draw.table(experiment, outcomes).count(summary) == len(experiment.rows)


def test_a_larger_tuning_budget_is_refused(tmp_path):
    text = 'question = "?"\nseeds = [0]\n[[row]]\nname = "ours"\ninner = [1, 2, 3, 4, 5, 6, 7]'
    (tmp_path / "unfair.toml").write_text(text)
    with pytest.raises(UserError, match="exactly 6"):
        design.load(str(tmp_path / "unfair.toml"))


def test_cosines_match_numpy():
    local = np.random.default_rng(0).normal(size=(3, 64, 64)).astype(np.float32)
    overall = local.mean(0) / np.linalg.norm(local.mean(0))
    sparse = [restatement.top_k(x) for x in local]
    found = cosines(local, None)
    expected = np.mean([np.vdot(x, overall) / np.linalg.norm(x) for x in sparse])
    assert found["cosine_local_top_k"] == pytest.approx(expected, abs=1e-5)
    assert found["cosine_local_averaged"] == pytest.approx(1, abs=1e-5)


def test_an_experiment_runs_once_and_is_drawn_from_its_files(tmp_path, monkeypatch):
    scale = settings.updated(load_config(tiny.SETTINGS), {"replicas": 8})
    monkeypatch.setattr("scripts.experiments.__main__.load_config", lambda _: scale)
    monkeypatch.setattr(design, "TRIALS", 1)
    text = 'question = "?"\nseeds = [0]\n[[row]]\nname = "ours"\ninner = [1]\ncosines = true'
    (tmp_path / "one.toml").write_text(text)

    def run():
        main((str(tmp_path / "one.toml"),), "tiny", (tiny.TEXT,), tmp_path, tmp_path / "work")
        return (tmp_path / "tiny" / "one.md").read_text()

    table = run()
    results = [json.loads(path.read_text()) for path in (tmp_path / "tiny" / "runs").iterdir()]
    (reported,) = (result for result in results if result["cosines"])
    assert f"| {reported['val_loss']:.3f} | 1 |" in table
    assert len(reported["cosines"]["cosine_error"]) == 8
    assert (tmp_path / "tiny" / "one.png").stat().st_size > 1000
    monkeypatch.setattr(Collective, "round", None)
    assert run() == table
