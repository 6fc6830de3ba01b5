"""`sparseloco plan`."""

import dataclasses
import json
import logging
from typing import Annotated, Any

import jax
import tyro
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from sparseloco_jax import settings
from sparseloco_jax.cli.settings import split_source
from sparseloco_jax.errors import UserError
from sparseloco_jax.training import advice, layouts, plan
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.mesh import MeshLayout, misfit, unsuited
from sparseloco_jax.training.methods import build_method, count
from sparseloco_jax.training.origin import resolved

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _PlanFlags:
    """Estimates a run's memory, traffic and time. It takes all the settings of `train`."""

    hardware: Annotated[plan.Hardware, tyro.conf.arg(name="")]
    peer: Annotated[plan.PeerResources, tyro.conf.arg(name="")]
    config: Annotated[Config, tyro.conf.arg(name="")]
    swarm: bool = False
    """Also estimate the run as a swarm, with a peer for each of --replicas."""
    json: bool = False
    """Print one JSON object, for scripts."""


def _duration(seconds: float) -> str:
    units = (("days", 86_400), ("h", 3600), ("min", 60), ("s", 1))
    unit, size = next(
        (u for u in units if seconds >= 2 * u[1] or u[1] == 1 <= seconds), ("ms", 1e-3)
    )
    return f"{seconds / size:,.{0 if seconds / size >= 100 else 1}f} {unit}"


def _table(estimates: list[plan.Estimate], training_seconds: float) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False)
    for estimate in estimates:
        table.add_column(estimate.method, justify="right")
    rows = {
        "State per device": [decimal(e.state_bytes_per_device) for e in estimates],
        "Activations per device, roughly": [
            decimal(e.activation_bytes_per_device) for e in estimates
        ],
        "Sent per replica and round": [decimal(e.bytes_per_round) for e in estimates],
        "Received": [decimal(e.bytes_received_per_round) for e in estimates],
        "Syncs per round": [str(e.syncs_per_round) for e in estimates],
        "Time per sync": [_duration(e.seconds_per_sync) for e in estimates],
        "Share of time training": [f"{e.training_share:.1%}" for e in estimates],
        "Whole run": [_duration(training_seconds / e.training_share) for e in estimates],
    }
    for name, cells in rows.items():
        table.add_row(name, *cells)
    return table


def _as_swarm(flags: _PlanFlags, config: Config, layout: MeshLayout) -> dict[str, Any] | None:
    if not flags.swarm:
        if flags.peer != plan.PeerResources():
            raise UserError(
                "--sealer-mbps, --save-every, --hosts and --host-cores are a swarm's. Add --swarm."
            )
        return None
    from sparseloco_jax.swarm.trainer.plan import of_run  # It needs the swarm's extra.

    if build_method(config).every_step:
        raise UserError(f"{config.method} exchanges at every step, too often for a swarm.")
    return dataclasses.asdict(of_run(config, flags.hardware, layout, flags.peer))


def _swarm_table(peer: dict[str, Any], training_seconds: float) -> Table:
    table = Table("One peer of a swarm", "", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[1].justify = "right"
    exchange, join, thinning = (peer[f"{n}_seconds"] for n in ("exchange", "join", "thinning"))
    rows = {
        f"Upload of {decimal(peer['payload_bytes'])}": _duration(peer["upload_seconds"]),
        **({"Waiting for the sealer's average": _duration(thinning)} if thinning else {}),
        f"Download of {decimal(peer['download_bytes'])}": _duration(peer["download_seconds"]),
        "Checking and decoding, meanwhile": _duration(peer["codec_seconds"]),
        "Compressing, saving, averaging and hashing": _duration(peer["local_seconds"]),
        "Whole exchange": _duration(exchange),
        "Share of time training, with no overlap": (
            f"{training_seconds / (training_seconds + exchange):.1%}"
        ),
        "Time to join": "never catches up" if join is None else _duration(join),
        "Requests per round": f"{peer['requests_per_round']:,}",
        "Host memory beyond the trainer's": decimal(peer["memory_per_host"]),
        "Disk per host": decimal(peer["disk_per_host"]),
        "More time for a sealer, among strangers": _duration(peer["sealer_seconds"]),
        "That sealer's requests per round": f"{peer['sealer_requests']:,}",
    }
    for row in rows.items():
        table.add_row(*row)
    return table


def _proposal(flags: _PlanFlags, config: Config, layout: MeshLayout) -> dict[str, Any] | None:
    hardware, copies = flags.hardware, 0
    if flags.swarm:
        from sparseloco_jax.swarm.trainer.offload import more_copies  # It needs the swarm's extra.

        copies = more_copies(config, overlap=True)
    if not (best := layouts.propose(config, layout, hardware.default_room, copies)):
        if not (best := layouts.propose(config, layout, 0.95 * hardware.device_gb * 2**30, copies)):
            return None
        _log.warning("On a GPU, the proposed step needs XLA_CLIENT_MEM_FRACTION=0.95.")
    names = [*(f"mesh.{name}" for name in layout.ways._fields), "inner.accumulate"]
    names += [] if config.model.factory else ["model.recompute"]
    return {name: dict(settings.flatten(best))[name] for name in names}


def _as_flags(proposal: dict[str, Any], config: Config) -> str:
    """Without the axes that neither the settings nor the proposal use."""
    given = dict(settings.flatten(config))
    flags = [
        f"--{name} {value}"
        for name, value in proposal.items()
        if not (name.startswith("mesh.") and value == given[name] == 1)
    ]
    return " ".join(
        flags + ["--model.no-remat"] * (config.model.remat and not config.model.factory)
    )


def _warn_of_loss(config: Config) -> None:
    if config.method != "sparseloco":
        return
    rounds, k = config.rounds, config.compress.k
    if rounds < advice.FEWEST_ROUNDS:
        _log.warning(
            f"This run has too few rounds ({rounds}): with under {advice.FEWEST_ROUNDS}, "
            "SparseLoCo ends far behind dense averaging. Lower --sync-every, or raise --steps."
        )
    elif k and k < advice.least_k(config):
        _log.warning(
            f"--compress.k {k} sends too little in {rounds} rounds. Raise it to "
            f"{advice.least_k(config)}, or lower --sync-every."
        )


def _suggestion(flags: _PlanFlags, config: Config, layout: MeshLayout) -> advice.Suggestion:
    def in_swarm(config: Config) -> advice.Seconds:
        peer = _as_swarm(flags, config, layout) or {}
        return advice.Seconds(peer["exchange_seconds"], peer["local_seconds"])

    return plan.suggest(config, flags.hardware, layout, in_swarm if flags.swarm else None)


def main(argv: list[str]) -> None:
    # A plan needs no device, but a model of one's own may make an array. That must not take the
    # accelerators from a run on this machine.
    jax.config.update("jax_platforms", "cpu")
    base, rest = split_source(argv)
    prog = "sparseloco plan [PRESET | FILE.toml]"
    default = _PlanFlags(plan.Hardware(), plan.PeerResources(), base)
    flags = tyro.cli(_PlanFlags, default=default, args=rest, prog=prog)
    config, hardware = resolved(flags.config), flags.hardware
    layout = plan.choose_layout(config, hardware)
    devices, weights = layout.devices, count(config.trainable.whole.shapes)
    trained = count(config.trainable.shapes)
    step = plan.step_seconds(config, hardware, layout)
    estimates = plan.estimate(config, hardware, layout)

    own = next(e for e in estimates if e.method == config.method)
    if reason := unsuited(config, layout.ways) or misfit(config, devices, layout.ways, None):
        _log.warning("`train` would refuse this mesh: %s.", reason)
    if own.state_bytes_per_device + own.activation_bytes_per_device > hardware.device_gb * 1e9:
        _log.warning("This run would not fit devices of %g GB.", hardware.device_gb)
    _warn_of_loss(config)
    peer, best = _as_swarm(flags, config, layout), _suggestion(flags, config, layout)
    proposal = _proposal(flags, config, layout)
    if flags.json:
        facts = {"weights": weights, "devices": devices, **layout.ways._asdict()}
        facts |= {"step_seconds": step, "trained_weights": trained, "proposal": proposal}
        methods = {e.method: dataclasses.asdict(e) for e in estimates}
        found = {"methods": methods, "suggestion": best._asdict()}
        print(json.dumps(facts | found | ({"swarm": peer} if peer else {})))
        return

    speed = (
        "as given" if hardware.step_seconds else f"at {hardware.device_tflops:g} TFLOP/s a device"
    )
    size = f"{weights:,} weights" + (f" ({trained:,} are trained)" if trained != weights else "")
    print(f"{size}, {config.replicas} replicas, {devices} devices ({layout.ways})")
    print(f"A round is {config.sync_every} steps of {_duration(step)}, {speed}.")
    down, up = hardware.mbps
    print(f"Links carry {down:,g} Mbit/s down and {up:,g} up.")
    Console(highlight=False).print(_table(estimates, config.steps * step))
    if peer:
        Console(highlight=False).print(_swarm_table(peer, config.sync_every * step))
    if proposal:
        print(f"For the step: {_as_flags(proposal, config)}")
    else:
        print("No mesh, recomputation or microbatch fits these devices.")
    choice = f"--compress.k {best.k} --sync-every {best.sync_every}"
    choice += f" --outer.keep {best.keep}" * bool(best.keep or config.outer.keep)
    choice += f" --fragments {best.fragments}" * (max(best.fragments, config.fragments) > 1)
    choice += ", and --overlap when you join" * best.overlap
    if best.training_share >= hardware.target_share:
        print(f"Suggested: {choice}, which trains {best.training_share:.1%} of the time.")
    else:
        print(
            f"Even {choice} trains only {best.training_share:.1%} of the time, and longer rounds "
            "or a smaller k would cost too much loss. Use faster links, fewer replicas or a larger "
            "batch."
        )
