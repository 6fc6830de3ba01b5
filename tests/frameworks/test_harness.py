"""The docs' recipe from an export to lm-evaluation-harness, on a tiny model and the real tasks."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

from sparseloco_jax import cli, models
from sparseloco_jax.cli.saved import load_saved

ROOT = Path(__file__).parents[2]
RECORDS = {"hellaswag": 10_042, "piqa": 1838, "arc_easy": 2376, "arc_challenge": 1172}
RUN = (
    "--replicas 8 --steps 2 --sync-every 2 --model.width 32 --model.layers 1 --model.heads 2 "
    "--data.sequence-length 512 --data.batch-size 1 --inner.warmup-steps 0 "
    "--inner.learning-rate 0.03 --log.eval-sequences 1 --log.sample-tokens 0"
)


def test_the_harness_scores_an_export_with_the_runs_own_likelihoods(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    page = (ROOT / "docs/harness.md").read_text().replace("\\\n", "")
    export, score = (
        shlex.split(re.search(rf"^{command} .*", page, re.MULTILINE)[0])[1:]
        for command in ("sparseloco export", "lm_eval")
    )
    cli.main(["train", "--out", "runs/quickstart", *RUN.split()])
    cli.main(export)
    subprocess.run([sys.executable, "-m", "scripts.offline_benchmarks", "."], check=True)
    few = ["--limit", "2", "--log_samples", "--device", "cpu"]
    subprocess.run([sys.executable, "-m", "lm_eval", *score, *few], check=True)

    (summary,) = tmp_path.rglob("results_*.json")
    counts = json.loads(summary.read_text())["n-samples"]
    assert {task: count["original"] for task, count in counts.items()} == RECORDS
    run = load_saved("runs/quickstart")
    logs = jax.jit(lambda x: jax.nn.log_softmax(models.Decoder(run.model, run.params)(x[None])[0]))
    for task in RECORDS:
        (samples,) = tmp_path.rglob(f"samples_{task}_*.jsonl")
        sample = json.loads(samples.read_text().splitlines()[0])
        for asked, (theirs, _) in zip(
            sample["arguments"].values(), sample["filtered_resps"], strict=True
        ):
            question, answer = (list(text.encode()) for text in asked.values())
            tokens = np.pad(question + answer, (0, 512))[:512]
            places = len(question) - 1 + np.arange(len(answer))
            ours = np.asarray(logs(tokens))[places, answer].sum()
            np.testing.assert_allclose(float(theirs), ours, rtol=1e-4)
