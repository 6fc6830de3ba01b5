"""`sparseloco train`."""

from sparseloco_jax.cli.settings import parse_config
from sparseloco_jax.training import cluster
from sparseloco_jax.training.loop import train


def main(argv: list[str]) -> None:
    with cluster.leaving_on_failure():
        signal = train(parse_config(argv, "train"))
    if signal:
        raise SystemExit(128 + signal)
