"""Compiles the programs of one peer of a sharded swarm for H100s, on a machine that has no GPU.

    pip install ".[cuda,swarm]"
    unshare -rn python scripts/compile_peer_for_gpu.py llama-8b [--cards 8]

Nothing is run: every figure is the compiler's, or counted from shapes.
"""

import collections
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import tyro
from compiling.cards import MEMORY, h100s

from sparseloco_jax.compress.aggregate import word_count
from sparseloco_jax.compress.payload import is_compressed
from sparseloco_jax.settings import updated
from sparseloco_jax.swarm.anchor import packed, summing
from sparseloco_jax.swarm.anchor.anchor import Anchor
from sparseloco_jax.swarm.anchor.cells import Spread
from sparseloco_jax.swarm.anchor.programs import Programs
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.trainer.transport import _Steps
from sparseloco_jax.training.batches import batch_layout
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import build_mesh
from sparseloco_jax.training.origin import resolved
from sparseloco_jax.training.presets import load_config
from sparseloco_jax.training.state import laid_out


class Compiler:
    """Compiles in the place of running, and keeps what each program needs beyond its arguments."""

    def __init__(self) -> None:
        self.needs: dict[str, int] = collections.defaultdict(int)
        self.name = ""

    def call(self, program: Any, *arguments: Any) -> Any:
        compiled = program.lower(*arguments).compile()
        use = compiled.memory_analysis()
        more = use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
        self.needs[self.name] = max(self.needs[self.name], more)
        return laid_out(compiled.out_info, compiled.output_shardings)

    def instead_of(self, jit: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **options: functools.partial(self.call, jit(*args, **options))


def _on_one_card(tree: Any) -> int:
    return sum(
        x.dtype.itemsize * math.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(tree)
    )


def _in_cells(compiler: Compiler, anchor: Anchor, spread: Spread, payloads: Any) -> int:
    """Compiles what moves, packs and averages cells. Gives the anchor's bytes on one card."""
    layout, [arrays], held = anchor._open, anchor.by_fragment, 0
    terms, _ = anchor._stepper.step(anchor._scalars)
    card, count, seen = jax.sharding.SingleDeviceSharding(spread.devices[0]), Settings().cap, set()

    def on_card(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=card)

    for n, leaf in enumerate(jax.tree.leaves(payloads, is_leaf=is_compressed)):
        cut, format = arrays.cuts[n], layout.formats[n]
        shard = on_card(spread.shard_shape(arrays.shapes[n], cut), np.float32)
        held += 4 * shard.size
        if leaf.format in seen:
            continue
        seen.add(leaf.format)
        compiler.name, out = "pack", spread.sharding(cut._replace(axis=0))
        cutter = jax.jit(packed.by_cell, static_argnums=(0, 1), out_shardings=out)
        dealt = compiler.call(cutter, leaf.format, cut, (leaf.regions, leaf.table))
        own = jax.tree.map(lambda x: on_card(x.sharding.shard_shape(x.shape), x.dtype), dealt)
        compiler.call(packed.pack, format, own)

        compiler.name, ones, zero = "average", [1] * count, np.int32(0)
        addends = summing.Addends.of([np.zeros(1, np.uint32)] * count, ones, ones, 0, count)
        addends = addends._replace(words_RxW=on_card((count, word_count(format)), np.uint32))
        arguments = format, "senders", cut.axis, [shard], zero, terms[n], zero, addends
        compiler.call(summing.step_cell, *arguments)
    return held


def main(preset: str, /, cards: int = 8) -> None:
    config = resolved(updated(load_config(preset), {"replicas": 1, "mesh": {"fsdp": cards}}))
    engine, compiler = Engine(config, build_mesh(config, h100s(cards))), Compiler()
    weights, inner, *_ = laid_out(engine.shapes, engine.shardings)
    programs = Programs(engine.method, weights, compiler.instead_of(engine.jit))
    steps, spread = _Steps(engine), Spread.of(weights)

    compiler.name = "step"
    tally, batch = compiler.call(steps.no_steps), batch_layout(config, engine.mesh, 1)
    compiler.call(steps.step.func, engine.frozen, weights, inner, tally, batch, np.int32(0))
    compiler.name = "compress"
    payloads, error, _ = programs.propose(0, weights, weights, programs.fresh(), True)
    anchor = Anchor.for_founding(weights, lambda _: engine.method, {}, spread, True)
    in_cells = _in_cells(compiler, anchor, spread, payloads)
    compiler.name = "restart"
    programs.restart(0, weights, error, weights, None)
    compiler.name = "checkpoint"
    compiler.call(steps.outer_state, weights, error)

    # The last anchor is kept during a round, and the new one is also laid out as the weights are.
    held = _on_one_card((weights, inner, error, weights)) + 2 * in_cells
    needs = ", ".join(f"{name} {size / 2**30:.1f}" for name, size in compiler.needs.items())
    print(f"{preset} on {cards} H100s. GiB of each, out of {MEMORY / 2**30:.0f}:")
    print(f"state {held / 2**30:.1f}; and one at a time: {needs}")
    if held + max(compiler.needs.values()) > MEMORY:
        sys.exit("That is over a card's memory.")


if __name__ == "__main__":
    tyro.cli(main)
