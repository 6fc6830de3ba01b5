"""Compiles the programs of one peer of a sharded swarm for H100s, on a machine that has no GPU.

    pip install ".[cuda,swarm]"
    unshare -rn python scripts/compile_peer_for_gpu.py llama-8b [--cards 8] [--card-gb 180] [flags]

Nothing is run: every figure is the compiler's, or counted from shapes. The other flags are those
of `sparseloco train`. With `--mesh.offload`, the exchange is compiled for the host's CPU.
"""

import argparse
import collections
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from compiling.cards import MEMORY, h100s
from compiling.rounds import USABLE

from sparseloco_jax.cli.settings import parse_config
from sparseloco_jax.compress.aggregate import word_count
from sparseloco_jax.compress.payload import is_compressed
from sparseloco_jax.models.sharding import batch_axes
from sparseloco_jax.models.trainable import on_mesh
from sparseloco_jax.swarm.anchor import norms, packed, summing
from sparseloco_jax.swarm.anchor.anchor import Anchor
from sparseloco_jax.swarm.anchor.cells import Spread
from sparseloco_jax.swarm.anchor.programs import Programs
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.trainer.offload import more_copies
from sparseloco_jax.swarm.trainer.transport import _Steps
from sparseloco_jax.training import layouts
from sparseloco_jax.training.batches import batch_layout
from sparseloco_jax.training.engine import PRIVATE, Engine
from sparseloco_jax.training.mesh import MeshLayout, build_mesh
from sparseloco_jax.training.origin import resolved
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
    terms, _ = anchor._stepper.step(anchor._scalars, anchor.method.stride)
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
        given: Any = addends
        if anchor.method.keep:
            thinned = anchor._applied.formats[n]
            compiler.call(summing.thin_cell, format, "senders", thinned, addends)
        if anchor.method.stride:
            compiler.call(summing.average_cell, format, "senders", addends)
            compiler.call(norms.squares, given := on_card(format.shape, np.float32))
        arguments = format, "senders", cut.axis, [shard], zero, terms[n], zero, given
        compiler.call(summing.step_cell, *arguments)
    return held


def _steps(compiler: Compiler, engine: Engine, steps: _Steps) -> int:
    """Compiles what must run on the cards. Gives the bytes that one of them always holds."""
    config, shapes, mesh = engine.config, engine.shapes, engine.mesh
    weights = laid_out(shapes.anchor, on_mesh(mesh, engine.param_specs))
    inner = laid_out(shapes.inner, engine.shardings.inner)
    compiler.name = "step"
    no_steps = engine.jit(engine.no_steps, out_shardings=jax.NamedSharding(mesh, PRIVATE))
    tally, batch = compiler.call(no_steps), batch_layout(config, mesh, 1)
    compiler.call(steps.step.func, engine.frozen, weights, inner, tally, batch, np.int32(0))
    if config.mesh.offload:  # The anchor then comes to the cards just for this.
        compiler.name, shares = "validate", np.ones((1, config.inner.accumulate), np.float32)
        dealt = jax.NamedSharding(mesh, jax.P("replica", None, batch_axes(mesh)))
        held_out = jax.tree.map(lambda x: x.update(shape=x.shape[1:], sharding=dealt), batch)
        compiler.call(engine.weighted_loss, weights, held_out, shares, engine.frozen)
        compiler.needs["validate"] += _on_one_card(weights)
    return _on_one_card((weights, inner))


def _exchange(compiler: Compiler, steps: _Steps) -> int:
    """Compiles the rest. Gives the bytes that it always holds for one card."""
    engine = steps.places.exchanging
    weights = laid_out(engine.shapes.anchor, engine.shardings.anchor)
    programs = Programs(engine.method, weights, compiler.instead_of(engine.jit))
    spread = Spread.of(weights)
    compiler.name = "compress"
    payloads, error, _ = programs.propose(0, weights, weights, programs.fresh(), True)
    compiler.name = "length"
    programs.squares(0, weights, weights, error)
    anchor = Anchor.for_founding(weights, lambda _: engine.method, {}, spread, True)
    in_cells = _in_cells(compiler, anchor, spread, payloads)
    compiler.name = "restart"
    programs.restart(0, weights, error, weights, None)
    compiler.name = "checkpoint"
    compiler.call(steps.outer_state, weights, error)

    # The last anchor is kept during a round, and the new one is also laid out as the weights are.
    return _on_one_card((error, weights)) + 2 * in_cells


def _report(where: str, held: int, needs: dict[str, int]) -> int:
    each = ", ".join(f"{name} {size / 2**30:.1f}" for name, size in needs.items())
    print(f"{where}: state {held / 2**30:.1f}; and one at a time: {each}")
    return held + max(needs.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("preset", help="a preset's name, or a TOML file")
    parser.add_argument("--cards", type=int, default=8)
    parser.add_argument("--card-gb", type=float, help="in place of an H100's memory")
    args, flags = parser.parse_known_args()
    memory = round(1e9 * args.card_gb) if args.card_gb else MEMORY
    jax.config.update("jax_num_cpu_devices", args.cards)
    config = resolved(parse_config([args.preset, *flags, "--replicas", "1"], "train"))
    mesh = build_mesh(config, h100s(args.cards, memory=memory))
    room = USABLE * memory, more_copies(config, overlap=False)
    engine = Engine(layouts.settled(config, MeshLayout.of(mesh), *room), mesh)
    steps, on_card = _Steps(engine), Compiler()
    for_exchange = Compiler() if config.mesh.offload else on_card
    held, more = _steps(on_card, engine, steps), _exchange(for_exchange, steps)

    how = f"{engine.ways}, recompute {engine.config.model.recompute}"
    print(f"{args.preset} on {args.cards} cards of {memory / 2**30:.1f} GiB: {how}. In GiB,")
    if config.mesh.offload:
        _report("on the host, for each card", more, for_exchange.needs)
    if _report("on a card", held + more * (not config.mesh.offload), on_card.needs) > memory:
        sys.exit("That is over a card's memory.")


if __name__ == "__main__":
    main()
