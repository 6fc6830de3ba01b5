"""Checkpoints on a real S3 server."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from scripts.benchmarking import seaweed
from sparseloco_jax import cli
from sparseloco_jax.training.state import laid_out
from sparseloco_jax.training.storage import arrays, blocks, s3_paths
from sparseloco_jax.training.storage.damage import Altered
from sparseloco_jax.training.storage.s3_paths import S3Path
from tests.swarm.conftest import _own_settings, server, url  # noqa: F401
from tests.training import tiny
from tests.training.test_hosts import start_hosts

pytestmark = [
    pytest.mark.xdist_group("runs"),
    pytest.mark.slow,
    pytest.mark.skipif(not seaweed.binary(), reason="SeaweedFS is not installed."),
]


@pytest.fixture
def root(request):
    return S3Path.of(request.getfixturevalue("url"))


def copy(source, target):
    if not source.is_dir():
        if not isinstance(target, S3Path):
            target.parent.mkdir(parents=True, exist_ok=True)
        return target.write_bytes(source.read_bytes())
    for path in source.iterdir():
        copy(path, target / path.name)


def test_any_mesh_reads_the_blocks_that_another_wrote(root, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 40)
    tree = {
        "a/b ü": jnp.arange(8 * 24, dtype=jnp.bfloat16).reshape(8, 24),
        "keys": jax.random.split(jax.random.key(3), 8),
        "count": jnp.int32(7),
        "flags": jnp.arange(8) % 3 == 0,
    }

    def on(shape, matrix):
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), shape), ("x", "y"))
        specs = {"a/b ü": matrix, "keys": jax.P("x"), "count": jax.P(), "flags": jax.P("y")}
        return jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)

    writer, named = arrays.writer(root), jax.device_put(tree, on((2, 4), jax.P("x", "y")))
    writer.save(root / "1", named, {})
    writer.close()
    wanted, sums = laid_out(tree, on((8, 1), jax.P(None, "x"))), arrays.checksums(named)
    found = arrays.read(root / "1/state", wanted, sums)
    assert all((found[name] == tree[name]).all() for name in tree)
    assert all(found[name].sharding == wanted[name].sharding for name in tree)

    (root / "1/state/count/scalar").unlink()
    with pytest.raises(Altered, match="count"):
        arrays.read(root / "1/state", wanted, sums)


def test_a_run_resumes_past_damage_and_leaves_its_neighbours(root, tmp_path, capsys):
    others = [root / name for name in ("tokens/0.bin", "older/10/commit_success.txt", "99/a")]
    for path in others:
        path.write_bytes(b"precious")
    out, flags = tmp_path / "run", ("--replicas", 8, "--checkpoint.directory", root)
    tiny.train(out, *flags)
    before = tiny.metrics(out)
    next((root / "8/state/anchor-head").iterdir()).write_bytes(b"cut short")
    tiny.train(out, *flags)

    assert "from step 18" in capsys.readouterr().err
    assert tiny.metrics(out) == before
    assert [path.read_bytes() for path in others] == [b"precious"] * 3
    names = {path.name for path in root.iterdir()}
    assert names == {"4", "6", "8", "99", "damaged", "older", "tokens"}

    cli.main(["eval", str(out)])
    loss = float(capsys.readouterr().out.split("Loss: ")[1].split()[0])  # On more of the text.
    assert loss == pytest.approx(before[-1]["val_loss"], abs=0.1)
    copy(root / "8", tmp_path / "disk/8")
    tiny.train(out, "--replicas", 8, "--checkpoint.directory", tmp_path / "disk", "--steps", 26)
    assert "from step 23" in capsys.readouterr().err

    copy(tmp_path / "disk/9", root / "9")
    with pytest.raises(SystemExit):
        tiny.train(out, *flags, "--steps", 26)
    assert "Copy it back to a disk" in capsys.readouterr().err
    assert (root / "9").exists()


def test_a_store_that_is_down_is_not_taken_for_damage(root, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{seaweed.free_ports(1)[0]}")
    monkeypatch.setattr(s3_paths, "PATIENCE", 0.1)
    with pytest.raises(SystemExit):
        tiny.train(tmp_path / "run", "--replicas", 8, "--checkpoint.directory", root)
    assert "does not answer" in capsys.readouterr().err


def test_two_hosts_with_no_shared_disk_write_what_one_resumes(root, tmp_path, capsys):
    flags = "--checkpoint.directory", root, "--steps", 6
    for process in start_hosts(tmp_path / "a", flags, (*flags, "--out", tmp_path / "b")):
        tiny.finish(process)
    tiny.train(tmp_path / "c", "--replicas", 8, "--checkpoint.directory", root, "--steps", 9)
    assert "from step 6" in capsys.readouterr().err
