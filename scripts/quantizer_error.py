"""Each quantizer's relative squared error, on the error buffers of a real run.

    python scripts/quantizer_error.py runs/quickstart

It reads the newest checkpoint, trains one more round to get what the quantizer would see next, and
divides the squared error by the squared size of the selected values.
"""

import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import sparseloco_jax as sl
from sparseloco_jax import data
from sparseloco_jax.training.batches import Batches
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import build_mesh
from sparseloco_jax.training.state import started
from sparseloco_jax.training.storage import folder
from sparseloco_jax.training.storage.checkpoints import Checkpoints
from sparseloco_jax.transforms.method import errors


def accumulated_buffers(out: Path) -> Any:
    """β·e + Δ of every replica, in the round after the newest checkpoint."""
    config = folder.read_config(out)
    corpus, engine = data.open_corpus(config.data), Engine(config, build_mesh(config))
    restored = Checkpoints(engine, corpus.fingerprint).restore()
    if restored is None:
        sys.exit(f"{out} has no checkpoint yet.")
    state, position = restored
    batches = Batches(corpus, config, engine.mesh).read(position.sequences, config.sync_every)
    start, tally = started(engine.method, state, config.replicas).weights, engine.no_steps()
    end, _, _ = engine.jit(engine.steps)(start, state.inner, tally, batches, config.sync_every)
    (error,) = errors(state.sender)
    return jax.tree.map(
        lambda e, a, b: np.asarray(config.compress.decay * e + a - b), error, start, end
    )


@jax.jit
def relative_errors(buffers: Any) -> dict[str, jax.Array]:
    def squares(buffer: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
        kept, _ = sl.chunked_top_k().update(buffer, ())
        exact, lost = sl.decode(kept), {}
        for scheme in ("lloyd", "published"):
            coded = sl.decode(sl.quantize(2, scheme).update(kept, ())[0])
            lost[scheme] = optax.tree.norm(optax.tree.sub(coded, exact), squared=True)
        return optax.tree.norm(exact, squared=True), lost

    size, lost = jax.lax.map(squares, buffers)
    return {scheme: value.sum() / size.sum() for scheme, value in lost.items()}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    found = relative_errors(accumulated_buffers(Path(sys.argv[1])))
    for scheme, error in found.items():
        print(f"{scheme:<10}{error:.5f}")
    print(f"{'ratio':<10}{found['lloyd'] / found['published']:.3f}")
