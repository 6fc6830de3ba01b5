"""`sparseloco plan`."""

import dataclasses
import json
import logging
from typing import Annotated

import tyro
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from sparseloco_jax import models
from sparseloco_jax.cli.settings import split_source
from sparseloco_jax.training import plan, rule
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.mesh import misfit
from sparseloco_jax.training.methods import count
from sparseloco_jax.training.origin import resolved

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Flags:
    """Estimates a run's memory, traffic and time. It takes all the settings of `train`."""

    hardware: Annotated[plan.Hardware, tyro.conf.arg(name="")]
    config: Annotated[Config, tyro.conf.arg(name="")]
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
        "Syncs per round": [str(e.syncs_per_round) for e in estimates],
        "Time per sync": [_duration(e.seconds_per_sync) for e in estimates],
        "Share of time training": [f"{e.training_share:.1%}" for e in estimates],
        "Whole run": [_duration(training_seconds / e.training_share) for e in estimates],
    }
    for name, cells in rows.items():
        table.add_row(name, *cells)
    return table


def _warn_of_loss(config: Config, best: plan.Suggestion) -> None:
    if config.method == "sparseloco":
        rounds, k = rule.rounds(config), config.compress.k
        if rounds < rule.FEWEST_ROUNDS:
            _log.warning(
                f"This run has too few rounds ({rounds}): with under {rule.FEWEST_ROUNDS}, "
                "SparseLoCo ends far behind dense averaging. Lower --sync-every, or raise --steps."
            )
        elif k and k < rule.least_k(config):
            _log.warning(
                f"--compress.k {k} sends too little in {rounds} rounds. Raise it to "
                f"{rule.least_k(config)}, or lower --sync-every."
            )
    if best.untested:
        _log.warning(
            f"The suggestion is outside the range that was tested ({'; '.join(best.untested)}), so "
            "it keeps the paper's decay and takes no step ahead."
        )


def main(argv: list[str]) -> None:
    base, rest = split_source(argv)
    prog = "sparseloco plan [PRESET | FILE.toml]"
    flags = tyro.cli(_Flags, default=_Flags(plan.Hardware(), base), args=rest, prog=prog)
    config, hardware = resolved(flags.config), flags.hardware
    layout = plan.choose_layout(config, hardware)
    devices, weights = layout.groups * layout.fsdp, count(models.build(config.model).shapes)
    step = plan.step_seconds(config, hardware, layout)
    estimates, best = (
        plan.estimate(config, hardware, layout),
        plan.suggest(config, hardware, layout),
    )

    own = next(e for e in estimates if e.method == config.method)
    if reason := misfit(config, devices, layout.fsdp, None):
        _log.warning("`train` would refuse this mesh: %s.", reason)
    if own.state_bytes_per_device + own.activation_bytes_per_device > hardware.device_gb * 1e9:
        _log.warning("This run would not fit devices of %g GB.", hardware.device_gb)
    _warn_of_loss(config, best)
    if flags.json:
        facts = {"weights": weights, "devices": devices, "fsdp": layout.fsdp, "step_seconds": step}
        methods = {e.method: dataclasses.asdict(e) for e in estimates}
        print(json.dumps({**facts, "methods": methods, "suggestion": best._asdict()}))
        return

    speed = (
        "as given" if hardware.step_seconds else f"at {hardware.device_tflops:g} TFLOP/s a device"
    )
    print(
        f"{weights:,} weights, {config.replicas} replicas, {devices} devices (fsdp {layout.fsdp})"
    )
    print(f"A round is {config.sync_every} steps of {_duration(step)}, {speed}.")
    print(f"Links carry {hardware.link_mbps:,g} Mbit/s each way.")
    Console(highlight=False).print(_table(estimates, config.steps * step))
    choice = f"--compress.k {best.k} --sync-every {best.sync_every}"
    feedback = f"--compress.decay {best.decay:g} --outer.step-ahead {best.step_ahead:g}"
    if best.training_share >= hardware.target_share:
        print(
            f"Suggested: {choice} {feedback}, which trains {best.training_share:.1%} of the time."
        )
    else:
        print(
            f"Even {choice} trains only {best.training_share:.1%} of the time, and longer rounds "
            "or a smaller k would cost too much loss. Use faster links, fewer replicas or a larger "
            "batch."
        )
