"""Optional copies of the metrics, for TensorBoard and Weights & Biases."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import UserError, require


class Tracker(Protocol):
    """Receives each line of `metrics.jsonl`. Every record has a `step`."""

    def log(self, record: Mapping[str, Any]) -> None: ...

    def close(self) -> None: ...


def _numbers(record: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in record.items() if isinstance(value, int | float)}


class _TensorBoard:
    def __init__(self, out: Path, config: Mapping[str, Any]) -> None:
        self._writer = require("tensorboard.summary", "tensorboard").Writer(
            str(out / "tensorboard")
        )

    def log(self, record: Mapping[str, Any]) -> None:
        for name, value in _numbers(record).items():
            if name != "step":
                self._writer.add_scalar(name, value, step=record["step"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    """Account, project and mode come from the client's own `WANDB_*` variables."""

    def __init__(self, out: Path, config: Mapping[str, Any]) -> None:
        wandb, id_file = require("wandb", "wandb"), out / "wandb-id"
        known = id_file.read_text().strip() if id_file.exists() else None
        try:
            self._run = wandb.init(
                dir=out, name=out.resolve().name, config=dict(config), id=known, resume="allow"
            )
        except wandb.Error as error:
            raise UserError(
                f"Weights & Biases did not start: {error} Run `wandb login`, or set "
                "WANDB_MODE=offline."
            ) from error
        write_atomically(id_file, self._run.id.encode())
        # Not wandb's own step, which may never go back, as ours does after a crash.
        self._run.define_metric("*", step_metric="step")

    def log(self, record: Mapping[str, Any]) -> None:
        self._run.log(_numbers(record))

    def close(self) -> None:
        self._run.finish()


_TRACKERS: dict[str, Callable[[Path, Mapping[str, Any]], Tracker]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WeightsAndBiases,
}


def open_trackers(
    names: Sequence[str], out_dir: Path, config_dict: Mapping[str, Any]
) -> list[Tracker]:
    """Starts the named trackers, which keep their files in `out_dir`. The caller closes them."""
    for name in names:
        if name not in _TRACKERS:
            raise UserError(f"There is no tracker {name!r}. Choose from: {', '.join(_TRACKERS)}.")
        require(name, name)
    return [_TRACKERS[name](out_dir, config_dict) for name in dict.fromkeys(names)]
