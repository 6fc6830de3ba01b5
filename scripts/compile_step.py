"""Compiles one replica's inner step for H100s, and says what each card sends, computes and holds.

    pip install ".[cuda]"
    unshare -rn python scripts/compile_step.py llama-8b [--cards 8] [flags]

Nothing is run: every figure is read from the compiled program. The other flags are those of
`sparseloco train`. Where MaxText is installed, each `--maxtext 'NAME=VALUE ...'` adds a row for its
step on the same cards, model and batch, with those of its settings. Set SPARSELOCO_HLO to a
directory to keep our program's text.
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compiling import cards, steps
from compiling.rounds import USABLE

from sparseloco_jax.cli.settings import parse_config
from sparseloco_jax.errors import UserError
from sparseloco_jax.training import layouts
from sparseloco_jax.training.batches import batch_layout
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import MeshLayout, build_mesh


def _row(name: str, config: Config, devices: int, costs: steps.Costs, *ours: str) -> str:
    by_axis = ", ".join(f"{axes} {size / 1e9:,.1f}" for axes, size in costs.sent.items())
    least, estimate = ours or ("", "")
    sent = sum(costs.sent.values())
    cells = [
        name,
        f"{sent / 1e9:,.2f} GB",
        by_axis,
        least,
        f"{costs.beside_products / (sent or 1):.0%}",
    ]
    cells += [f"{costs.operations / steps.useful_operations(config, devices):.3f}"]
    return "| " + " | ".join([*cells, f"{costs.memory / 1e9:.1f} GB", estimate]) + " |"


def _ours(config: Config, devices: Sequence[Any]) -> str:
    layout = MeshLayout.of(mesh := build_mesh(config, devices))
    config = layouts.settled(config, layout, USABLE * cards.MEMORY)
    engine = Engine(config, mesh)
    compiled = engine.lowered(batch_layout(config, mesh, 1))["compute"].compile()
    if folder := os.environ.get("SPARSELOCO_HLO"):
        Path(folder, "step.txt").write_text(compiled.as_text())
    costs = steps.of(compiled, config, mesh.shape, steps.expert_passes(config, layout.ways))
    least = sum(layouts.least_traffic(config, layout.ways).values())
    name = f"{layout.ways}, {config.inner.accumulate} parts, recompute {config.model.recompute}"
    over = f"{sum(costs.sent.values()) / least:.3f}" if least else ""
    estimate = f"{sum(layouts.memory(config, layout)) / 1e9:.1f} GB"
    return _row(name, config, len(devices), costs, over, estimate)


def _maxtext(config: Config, devices: Sequence[Any], settings: str) -> str:
    from benchmarking import maxtext_step  # Only here is MaxText needed.

    step = maxtext_step.Step(config, devices, settings.split())
    costs = steps.of(step.compiled, config, step.mesh.shape)
    return _row(f"MaxText: {settings}", config, len(devices), costs)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("preset", help="a preset's name, or a TOML file")
    parser.add_argument("--cards", type=int, default=cards.IN_A_NODE, help="of the replica")
    parser.add_argument("--maxtext", action="append", default=[], metavar="SETTINGS")
    parser.add_argument("--only-maxtext", action="store_true", help="leave out our own row")
    args, flags = parser.parse_known_args()
    if args.cards < 1:
        parser.error("--cards must be at least 1")
    try:
        config = parse_config([args.preset, *flags, "--replicas", "1"], "train")
        devices = cards.h100s(args.cards)
        print(
            "| Step | Sent | By axis | Over the least | Sent beside products "
            "| Executed over useful operations | Memory | As `plan` estimates it |\n"
            + "| --- " * 8
            + "|"
        )
        if not args.only_maxtext:
            print(_ours(config, devices), flush=True)
        for settings in args.maxtext:
            print(_maxtext(config, devices, settings), flush=True)
    except UserError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
