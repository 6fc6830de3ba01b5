"""Whole runs: stopped, damaged, moved to other meshes, and resumed."""

import json
import re
import shutil
import signal
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath

from sparseloco_jax import cli, settings
from sparseloco_jax.errors import RunFailed, UserError
from sparseloco_jax.training import origin
from sparseloco_jax.training.batches import Batches
from sparseloco_jax.training.collective import Collective
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import build_mesh
from sparseloco_jax.training.state import Position
from sparseloco_jax.training.storage import checkpoints, folder, ownership
from sparseloco_jax.training.storage.arrays import checksums, named
from sparseloco_jax.training.storage.checkpoints import load_anchor
from tests.training import tiny

pytestmark = pytest.mark.xdist_group("runs")

MESH = ("--replicas", 8)
"""One replica on each device, in this process and in its children."""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    tiny.train(out, *MESH)
    return out


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def test_a_run_leaves_metrics_checkpoints_and_a_plot(unbroken):
    records = tiny.metrics(unbroken)
    assert [(r["round"], r["step"]) for r in records] == [(n, min(3 * n, 23)) for n in range(1, 9)]
    assert [r["round"] for r in records if "val_loss" in r] == [4, 8]
    assert records[-1]["val_loss"] < records[0]["train_loss"] - 1
    assert records[-1]["epoch"] == pytest.approx(23 * 8 * 4 * 16 / (0.9 * 11_358), rel=0.01)
    assert records[-1]["tokens"] == 23 * 8 * 4 * 16
    # 13 full tiles, two halves for the keys and values, and three vectors.
    assert {r["bytes_sent"] for r in records} == {4 * (13 * 37 + 2 * 19 + 3 * 3)}
    assert all(0 < r["overlap"] < 1 and r["error_norm"] > 0 for r in records)
    assert tiny.rounds_saved(unbroken) == [4, 6, 8]
    assert (unbroken / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_a_finished_run_only_shows_its_summary_again(unbroken, copy, capsys):
    tiny.train(copy, *MESH, "--log.sample-tokens", 30)
    output = capsys.readouterr().out
    assert f"Validation loss: {tiny.metrics(unbroken)[-1]['val_loss']:.4f}" in output
    assert "× less" in output
    assert len((copy / "sample.txt").read_text()) > 20
    assert tiny.metrics(copy) == tiny.metrics(unbroken)


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_on_the_same_bits(unbroken, tmp_path):
    out = tmp_path / "run"
    moments = [
        lambda: (out / "run.json").exists(),
        lambda: any((out / "checkpoints").glob("2.*tmp*/*")),
        lambda: any((out / "checkpoints").glob("[468].*tmp*/state*/*")),
    ]
    for moment in moments:
        process = tiny.start(out, *MESH)
        tiny.wait_for(moment, process)
        process.kill()
        tiny.finish(process, -signal.SIGKILL)
    assert 2 in tiny.rounds_saved(out)
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9')
    tiny.train(out, *MESH)
    tiny.assert_same_bits(out, unbroken)
    assert tiny.metrics(out) == tiny.metrics(unbroken)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_first(unbroken, tmp_path, monkeypatch, number):
    one_round = Collective.round

    def interrupted(self):
        if self.position.round == 2:
            signal.raise_signal(number)
        return one_round(self)

    with monkeypatch.context() as patch:
        patch.setattr(Collective, "round", interrupted)
        with pytest.raises(SystemExit) as stop:
            tiny.train(tmp_path, *MESH)
    assert (stop.value.code, tiny.rounds_saved(tmp_path)) == (128 + number, [2, 3])
    tiny.train(tmp_path, *MESH)
    tiny.assert_same_bits(tmp_path, unbroken)


def largest_file(checkpoint):
    return max((p for p in checkpoint.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def flip_a_bit(checkpoint):
    data = bytearray(largest_file(checkpoint).read_bytes())
    data[len(data) // 2] ^= 1
    largest_file(checkpoint).write_bytes(data)


def alter_the_position(checkpoint):
    path = checkpoint / "record" / "metadata"
    path.write_text(path.read_text().replace('"step": 23', '"step": 22'))


def swap_the_arrays(checkpoint):
    """Files that are valid in themselves, which only the run's own checksums can tell."""
    shutil.rmtree(checkpoint / "state")
    shutil.copytree(checkpoint.with_name("6") / "state", checkpoint / "state")


DAMAGE = {
    "truncated": lambda checkpoint: largest_file(checkpoint).write_bytes(b"x"),
    "flipped": flip_a_bit,
    "swapped": swap_the_arrays,
    "altered": alter_the_position,
    "missing": lambda checkpoint: shutil.rmtree(checkpoint / "state"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_every_kind_of_damage_is_noticed(copy, kind):
    DAMAGE[kind](copy / "checkpoints" / "8")
    assert restored(copy, devices=8)[1].round == 6


class HttpError(Exception):
    """As a bucket's client raises it."""


@pytest.mark.parametrize(
    "failure",
    [
        ValueError("UNAVAILABLE: try again"),
        ValueError("ABORTED: All 32 retry attempts failed"),
        ValueError("INVALID_ARGUMENT: HTTP response code: 400"),
        ValueError("Bad Request: no such project"),
        HttpError("Invalid Credentials, 401"),
        HttpError("429"),
        Exception("503 Service Unavailable"),
        ConnectionResetError(),
        MemoryError(),
    ],
    ids=str,
)
def test_a_failed_read_is_not_taken_for_damage(unbroken, monkeypatch, failure):
    def refuse(*_, **__):
        raise Exception("while reading") from failure

    monkeypatch.setattr("orbax.checkpoint.PyTreeCheckpointHandler.restore", refuse)
    with pytest.raises(RunFailed, match="could not be read"):
        load_anchor(unbroken)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "bool", "complex64", "uint32"])
def test_the_checksum_notices_a_change_in_a_leaf_of_any_type(dtype):
    x = np.zeros((3, 5), dtype)
    y = x.copy()
    y[2, 1] = 1j if dtype == "complex64" else 1
    sums = checksums({"x": x, "y": y, "key": jax.random.key(1)})
    assert len(set(sums.values())) == 3


def test_only_what_this_run_wrote_is_removed(unbroken, tmp_path, capsys):
    shared, flags = tmp_path / "shared", (*MESH, "--checkpoint.directory", tmp_path / "shared")
    names = [
        "tokens/0.bin",
        "2024/a",
        "900/state/a",
        "x.orbax-checkpoint-tmp/a",
        "metadata/a",
        "6/a",
    ]
    for name in names:
        (shared / name).parent.mkdir(parents=True)
        (shared / name).write_text("precious")
    with pytest.raises(SystemExit, match="2"):
        tiny.train(tmp_path / "run", *flags)
    assert "6 is not a checkpoint of this run" in capsys.readouterr().err
    (shared / "6").rename(shared / "six")
    before = tiny.snapshot(shared)
    tiny.train(tmp_path / "run", *flags)
    assert before.items() <= tiny.snapshot(shared).items()
    assert sorted(p.name for p in shared.glob("?")) == ["4", "6", "8"]


def test_a_stray_file_neither_hides_a_checkpoint_nor_goes_with_it(copy):
    root = epath.Path(copy / "checkpoints")
    (root / "8" / ".DS_Store").write_text("mine")
    shutil.rmtree(root / "6" / "record")
    assert ownership.saved_rounds(root) == [8, 6, 4]
    ownership.remove(root, 8)
    assert [path.name for path in (root / "8").iterdir()] == [".DS_Store"]
    assert ownership.saved_rounds(root) == [6, 4]


def test_a_machine_without_the_folder_takes_the_settings_from_the_checkpoints(unbroken, tmp_path):
    stored = folder.read_config(unbroken)
    places = {"out": str(tmp_path), "checkpoint": {"directory": str(unbroken / "checkpoints")}}
    assert origin.stored_run(settings.updated(Config(), places))[0] == stored


def test_metrics_that_were_cut_short_are_named_and_the_totals_stay_right(copy, capsys):
    lines = (copy / "metrics.jsonl").read_text().splitlines(keepends=True)
    (copy / "metrics.jsonl").write_text("".join(lines[:3]))
    tiny.train(copy, *MESH)
    output = capsys.readouterr()
    assert "only 3 of the 8 rounds" in output.err
    assert f"each replica: {8 * json.loads(lines[0])['bytes_sent'] / 1000:.1f} kB" in output.out


def test_a_full_disk_is_named(copy, monkeypatch, capsys):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(SystemExit, match="1"):
        tiny.train(copy, *MESH)
    assert f"No space left on device: '{copy / 'metrics.jsonl'}'" in capsys.readouterr().err


def test_a_damaged_checkpoint_gives_way_to_the_one_before(unbroken, copy, capsys):
    flip_a_bit(copy / "checkpoints" / "8")
    tiny.train(copy, *MESH)
    notices = capsys.readouterr().err
    assert "8 is damaged" in notices
    assert "from step 18" in notices
    tiny.assert_same_bits(copy, unbroken)
    assert len(list((copy / "checkpoints" / "damaged").iterdir())) == 1


def test_with_every_checkpoint_damaged_nothing_is_overwritten(copy, capsys):
    for number in tiny.rounds_saved(copy):
        DAMAGE["truncated"](copy / "checkpoints" / str(number))
    before = tiny.snapshot(copy)
    with pytest.raises(SystemExit, match="2"):
        tiny.train(copy, *MESH)
    assert "Every checkpoint" in capsys.readouterr().err
    assert tiny.snapshot(copy) == before


@pytest.mark.parametrize(("factor", "cause"), [(1e3, "max_loss"), (np.nan, "on any replica")])
def test_a_run_that_diverges_stops_and_keeps_its_checkpoint(
    copy, monkeypatch, capsys, factor, cause
):
    for number in (6, 8):
        shutil.rmtree(copy / "checkpoints" / str(number))
    before = tiny.snapshot(copy / "checkpoints")
    one_round = Collective.round

    def exploding(self):
        if self.position.round == 5:
            anchor = {**self.anchor, "head": self.anchor["head"] * factor}
            self.state = self.state._replace(anchor=anchor)
        return one_round(self)

    monkeypatch.setattr(Collective, "round", exploding)
    with pytest.raises(SystemExit, match="1"):
        tiny.train(copy, *MESH)
    assert re.search(f"diverged at step 18: .*{cause}", capsys.readouterr().err)
    assert tiny.snapshot(copy / "checkpoints") == before


def restored(out, **changes):
    devices = jax.devices()[: changes.pop("devices")]
    config = settings.updated(folder.read_config(out), changes)
    engine = Engine(config, build_mesh(config, devices))
    state, position = checkpoints.Checkpoints(engine, folder.read_identity(out)["corpus"]).restore()
    assert jax.tree.all(
        jax.tree.map(lambda x, s: x.sharding.is_equivalent_to(s, x.ndim), state, engine.shardings)
    )
    return named(jax.device_get(state)), position


@pytest.mark.parametrize(
    "mesh", [{"devices": 1}, {"devices": 8, "mesh": {"fsdp": 4, "offload": True}}]
)
def test_another_mesh_restores_the_same_state(unbroken, mesh):
    arrays, _ = restored(unbroken, **mesh)
    np.testing.assert_equal(arrays, tiny.saved(unbroken)[0])


@pytest.mark.parametrize(("replicas", "devices"), [(3, 6), (12, 4)])
def test_another_replica_count_keeps_the_inner_state_and_the_mean_error(
    unbroken, replicas, devices
):
    arrays, position = restored(unbroken, replicas=replicas, devices=devices)
    assert (position.sequences, position.resizes) == (23 * 4, ((23 * 4, 8),))
    for name, old in tiny.saved(unbroken)[0].items():
        if name.startswith("sender"):
            assert len(arrays[name]) == replicas
            np.testing.assert_allclose(arrays[name].mean(0), old.mean(0), atol=1e-7)
        else:
            carried = old[np.arange(replicas) % 8] if name.startswith("inner") else old
            np.testing.assert_array_equal(arrays[name], carried)


def test_a_run_stored_in_format_1_opens(tmp_path):
    with tarfile.open(Path(__file__).with_name("run-v1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    arrays, position = restored(tmp_path, devices=2)
    assert (position.round, position.step) == (2, 4)
    assert {name.split("-")[0] for name in arrays} == {"anchor", "inner", "sender", "receiver"}
    np.testing.assert_equal(arrays, tiny.saved(tmp_path)[0])
    np.testing.assert_array_equal(load_anchor(tmp_path)[1]["embedding"], arrays["anchor-embedding"])


def test_a_run_stored_in_format_2_opens(tmp_path):
    """It has two fragments, and a mixture of two corpora."""
    with tarfile.open(Path(__file__).with_name("run-v2.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    arrays, position = restored(tmp_path, devices=2)
    assert position == Position(round=2, step=8, sequences=32, tokens=1024, bytes_sent=916)
    assert "progress" in {name.split("-")[0] for name in arrays}
    np.testing.assert_equal(arrays, tiny.saved(tmp_path)[0])
    config = folder.read_config(tmp_path)
    assert (config.fragments, config.data.weights) == (2, (3, 1))


def test_a_run_stopped_in_format_1_goes_on_as_its_release_did(tmp_path):
    with tarfile.open(Path(__file__).with_name("stopped-v1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    flags = (
        "--replicas 2 --steps 15 --sync-every 3 --model.width 16 --model.layers 1 --model.heads 2 "
        "--model.ffn 16 --model.tie-embeddings --data.sequence-length 16 --data.batch-size 4 "
        "--data.validation-fraction 0.1 --inner.warmup-steps 3 --log.eval-sequences 8 "
        "--log.sample-tokens 0 --mesh.fsdp 4"
    )
    cli.main(["train", "--data.path", tiny.TEXT, "--out", str(tmp_path), *flags.split()])
    records = tiny.metrics(tmp_path)
    losses = [record["train_loss"] for record in records[2:]] + [records[-1]["val_loss"]]
    assert losses == pytest.approx([5.7154147, 5.6814028, 5.7195237, 5.4839830], abs=2e-5)


def test_a_mistyped_checkpoint_directory_loses_nothing(copy, tmp_path, capsys):
    before = tiny.snapshot(copy)
    with pytest.raises(SystemExit, match="2"):
        tiny.train(copy, *MESH, "--checkpoint.directory", tmp_path / "elsewhere")
    assert "has its checkpoints in" in capsys.readouterr().err
    assert tiny.snapshot(copy) == before


def test_a_run_that_never_started_gives_way_to_a_retry(tmp_path, capsys):
    for seed in (1, 2):
        with pytest.raises(SystemExit, match="2"):
            tiny.train(tmp_path, "--seed", seed, "--checkpoint.directory", Path(__file__, "x"))
        assert "cannot be written" in capsys.readouterr().err
        assert folder.read_config(tmp_path).seed == seed


def test_a_run_from_a_later_release_is_refused(copy, capsys):
    stored = json.loads((copy / "run.json").read_text())
    (copy / "run.json").write_text(json.dumps({**stored, "version": folder.VERSION + 1}))
    with pytest.raises(SystemExit, match="2"):
        tiny.train(copy, *MESH)
    assert "Upgrade" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(("--seed", 1), "seed is 0 there and 1 here"), (("--data.path", __file__), "other data")],
)
def test_a_different_run_is_refused_and_left_alone(copy, capsys, flags, cause):
    before = tiny.snapshot(copy)
    with pytest.raises(SystemExit, match="2"):
        tiny.train(copy, *MESH, *flags)
    assert cause in capsys.readouterr().err
    assert tiny.snapshot(copy) == before


@pytest.mark.slow
def test_a_run_whose_data_fails_saves_the_rounds_that_are_done(tmp_path, monkeypatch):
    def read(self, start, *arguments, real=Batches.read):
        if start >= 2 * 3 * self._config.data.batch_size:
            raise UserError("The store refused.")
        return real(self, start, *arguments)

    monkeypatch.setattr(Batches, "read", read)
    with pytest.raises(SystemExit, match="2"):
        tiny.train(tmp_path, "--sync-every", 3, "--steps", 12, "--checkpoint.every", 100)
    assert tiny.rounds_saved(tmp_path) == [2]
