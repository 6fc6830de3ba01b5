"""What a finished run shows: its loss, its traffic, a plot and a sample of its text."""

import dataclasses
import functools
import io
import math
from pathlib import Path
from typing import Any

import jax
from jax.sharding import NamedSharding
from rich.filesize import decimal

from sparseloco_jax import hosts, models
from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import printable
from sparseloco_jax.training.engine import SHARED
from sparseloco_jax.training.methods import count
from sparseloco_jax.training.storage import folder
from sparseloco_jax.training.transport import Run, Transport

_LARGEST_TO_SAMPLE = 10**9
_PROMPT_TOKENS = 16


def _sample(run: Run, anchor: Any) -> str | None:
    """The model's continuation of some held-out text, from one device."""
    config, tokenizer = run.config, run.corpus.tokenizer
    engine, weights = run.engine, count(run.engine.model.whole.shapes)
    if config.model.factory or not config.log.sample_tokens or weights > _LARGEST_TO_SAMPLE:
        return None
    everywhere = functools.partial(engine.jit, out_shardings=NamedSharding(engine.mesh, SHARED))
    anchor = everywhere(lambda tree: tree)(anchor)  # It may have been in host memory.
    if engine.frozen:
        anchor = everywhere(engine.model.merged)(anchor, engine.frozen)
    if not hosts.is_first():
        return None
    length = config.data.sequence_length
    prompt = [int(token) for token in run.corpus.validation[: min(_PROMPT_TOKENS, length)]]
    new = models.generate(
        dataclasses.replace(config.model, context=length),
        jax.tree.map(lambda leaf: leaf.addressable_data(0), anchor),
        prompt,
        max_new_tokens=config.log.sample_tokens,
        temperature=0.8,
        top_p=0.95,
    )
    return tokenizer.decode(prompt + new.tolist())


def _plot(records: list[dict[str, Any]], title: str) -> bytes:
    from matplotlib.figure import Figure

    from sparseloco_jax.training.reporting import charts

    metrics = charts.Metrics(records)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for key, label, style in (("train_loss", "training", "-"), ("val_loss", "validation", "o--")):
        x, y = charts.series(metrics.column("step"), metrics, key)
        axes.plot(x, y, style, label=label, **(charts.lone_points(y) if style == "-" else {}))
    axes.set(title=title, xlabel="step", ylabel="loss (nats per token)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(image := io.BytesIO(), format="png", dpi=120)
    return image.getvalue()


def summarize(run: Run, transport: Transport, val_loss: float) -> None:
    anchor, position = transport.anchor, transport.position
    sample = _sample(run, anchor)
    if not hosts.is_first():
        return
    config, out = run.config, Path(run.config.out)
    records = folder.read_metrics(out)
    unit = "byte" if run.corpus.tokenizer.name == "bytes" else "token"
    print(f"Validation loss: {val_loss:.4f} nats per {unit} ({val_loss / math.log(2):.3f} bits)")
    if sent := position.bytes_sent or sum(record["bytes_sent"] for record in records):
        rounds = position.round if position.bytes_sent else len(records) / config.fragments
        exchanges = config.steps if run.engine.method.every_step else rounds
        by = "by each replica" if position.bytes_sent else f"in the {len(records)} rounds on record"
        dense = round(4 * count(anchor) * exchanges)
        print(
            f"Sent {by}: {decimal(sent)}, against {decimal(dense)} in dense float32 "
            f"({dense / sent:.1f}× less)"
        )
        if both := [record for record in records if record.get("bytes_received")]:
            up, down = (sum(r[key] for r in both) for key in ("bytes_sent", "bytes_received"))
            # Dense arrays pass a collective's ring twice. A swarm would fetch their average.
            copies = 2 - 2 / config.replicas if position.bytes_sent else 1
            received = round(down * sent / up)
            saving = copies * dense / received
            print(
                f"Received: {decimal(received)}. Dense float32 takes {saving:.1f}× as much, and "
                f"8 bits {saving / 4:.1f}×"
            )
    write_atomically(
        out / "loss.png", _plot(records, f"{config.method}, {count(anchor):,} weights")
    )
    print(f"Loss plot: {out / 'loss.png'}")
    if sample is not None:
        write_atomically(out / "sample.txt", sample.encode())
        print(f"Sample:\n{printable(sample)}")
