"""Does scoring keep one bad peer of five from hurting the loss?

python scripts/swarm_bad_peers.py [--steps 600] [--seed 0]

Real trainers over a directory. The bad peer doubles its norm, the most that clipping lets pass.
"""

import collections
import multiprocessing
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

from sparseloco_jax import cli, swarm
from sparseloco_jax.compress.payload import Chunks, is_compressed
from sparseloco_jax.swarm.peer import runs
from sparseloco_jax.swarm.state.anchor import Anchor
from sparseloco_jax.swarm.views import status
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.presets import load_config
from sparseloco_jax.training.storage.folder import read_metrics


def spoiled(payload: Any, attack: str, rng: np.random.Generator) -> Any:
    def spoil(kept: Any, size: int) -> Chunks:
        levels = np.where(kept.levels > 0, kept.levels + 16, 0).astype(np.uint16)
        if attack == "flipped":
            return Chunks(kept.indices, kept.values ^ 1, levels)
        chunks, keep = kept.indices.shape[-2:]
        places = np.sort(rng.random((chunks, size)).argsort()[:, :keep]).astype(np.int32)
        return Chunks(places, kept.values ^ rng.integers(0, 2, kept.values.shape, np.uint8), levels)

    flat = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), payload.regions)
    regions = map(spoil, flat, (region.size for region in payload.format.regions))
    return type(payload)(payload.format, tuple(regions))


def peer(folder: Path, number: int, attack: str | None) -> None:
    with (folder / f"{number}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    dumps, rng = Anchor.dumps, np.random.default_rng(0)

    def lying(anchor: Anchor, payloads: Any) -> list[bytes]:
        bad = jax.tree.map(lambda p: spoiled(p, attack, rng), payloads, is_leaf=is_compressed)
        return dumps(anchor, bad)

    if attack:
        Anchor.dumps = lying
        # Taking its own lies back would blow up its norm, and give it away.
        Anchor.decode = lambda anchor, _: jax.tree.map(np.zeros_like, anchor.params)
    flags = f"--key={folder}/{number}.pem", f"--out={folder}/{number}", "--log.eval-every=0"
    cli.main(["swarm", "join", str(folder / "store"), *flags, "--log.sample-tokens=0"])


def run(folder: Path, config: Config, attack: str | None, score: bool) -> tuple[float, str]:
    """The final loss, and how often each peer was left out."""
    peers, store = 5 if attack else 4, str(folder / "store")
    settings = swarm.Settings(quorum=peers, grace=600, slots=5, score=score)
    charter = runs.init(store, config, settings, folder / "0.pem")
    for n in range(1, peers):
        public, name = swarm.keygen(folder / f"{n}.pem"), "bad" if n == 4 else f"honest-{n}"
        swarm.admit(store, public, key=folder / "0.pem", name=name, seals=False)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sparseloco_jax.cli.swarm", "matplotlib.figure"])
    processes = [
        context.Process(target=peer, args=(folder, n, attack if n == 4 else None), daemon=True)
        for n in range(peers)
    ]
    for process in processes:
        process.start()
    for n, process in enumerate(processes):
        process.join()
        assert process.exitcode == 0, (folder / f"{n}.log").read_text()
    charter.refresh()
    left_out = collections.Counter(e["peer"] for e in status.report(charter, 10**6)["exclusions"])
    last = read_metrics(folder / "0")[-1]
    bad = left_out.pop("bad", 0)
    counts = (
        f"left out: bad {bad} of {last['round']}, honest {left_out.total()} of {4 * last['round']}"
    )
    return last["val_loss"], counts


def main(steps: int = 600, seed: int = 0, unscored: bool = True) -> None:
    config = Config.from_dict(load_config("quickstart").to_dict() | {"steps": steps, "seed": seed})
    cases = [("noise", True), ("flipped", True), (None, False)]
    cases += [("noise", False), ("flipped", False)] * unscored
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{scratch}/compiled")
        losses = {}
        for n, (attack, score) in enumerate(cases):
            loss, counts = run(Path(scratch, str(n)), config, attack, score)
            name = f"{attack}, scoring {'on' if score else 'off'}" if attack else "4 honest peers"
            print(f"{name:22} loss {loss:.4f}; {counts}", flush=True)
            losses[name] = loss
    honest = losses.pop("4 honest peers")
    for name, loss in losses.items():
        print(f"{name:22} {loss / honest - 1:+.2%} against the honest peers alone")


if __name__ == "__main__":
    tyro.cli(main)
