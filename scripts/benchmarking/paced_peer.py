"""`python -m scripts.benchmarking.paced_peer SECONDS swarm join ...`

A peer that waits so long in each step, as a host does for its accelerator. Its metrics also have
the `clock` at the end of each round.
"""

import sys
import time
from typing import Any

from sparseloco_jax.cli import main
from sparseloco_jax.swarm.trainer.transport import Swarm
from sparseloco_jax.training.batches import Batches


def pace(seconds: float) -> None:
    read, round = Batches.read, Swarm.round

    def slow_read(*arguments: Any, **named: Any) -> Any:
        time.sleep(seconds)
        return read(*arguments, **named)

    def timed_round(swarm: Swarm) -> Any:
        metrics = round(swarm)
        return metrics and metrics | {"clock": time.monotonic()}

    Batches.read, Swarm.round = slow_read, timed_round


if __name__ == "__main__":
    pace(float(sys.argv.pop(1)))
    main()
