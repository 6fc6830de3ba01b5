"""`sparseloco train`."""

from sparseloco_jax.cli.settings import parse_config
from sparseloco_jax.training import hosts
from sparseloco_jax.training.loop import train


def main(argv: list[str]) -> None:
    with hosts.leaving_on_failure():
        signal = train(parse_config(argv, "train"))
    if signal:
        raise SystemExit(128 + signal)
