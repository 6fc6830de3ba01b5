"""A joiner on a slow link, in simulated time."""

import contextlib
import re

from scripts.benchmarking.made_up import Tally
from sparseloco_jax.swarm.store import snapshots
from tests.swarm.simulation import World
from tests.swarm.test_protocol import contributors, once


def swarm_and_joiner(rounds, **options):
    world = World(rounds=rounds, grace=1)
    for n in range(2):
        world.add(f"p{n}", step=0.5)
    return world, world.add("slow", step=0.5, **options)


def test_a_snapshot_that_takes_many_rounds_to_fetch_is_kept_and_the_joiner_catches_up():
    chores, fetched = [], []

    @contextlib.contextmanager
    def meanwhile(chore):
        chores.append(chore)
        yield

    def download(node):
        while f"snapshots/{4 * snapshots.LEASE}/index" not in world.objects:
            node.sleep(max(chores[-1](), 0.1))
        fetched.append(first_part in world.objects)

    first_part = f"snapshots/0/{Tally().hashes()[0]}"
    world, joiner = swarm_and_joiner(8 * snapshots.LEASE, hook=once("get", first_part, download))
    joiner.meanwhile = meanwhile
    world.run().check()
    assert (fetched, len(chores)) == ([True], 1)
    assert "slow" in contributors(world)[-1]
    assert "cannot catch up" not in " ".join(joiner.said)


def test_a_joiner_that_falls_further_behind_is_told_the_speed_that_it_needs():
    def throttled(node, operation, key):
        if operation == "get" and key.startswith("parts/"):
            node.sleep(8)

    world, joiner = swarm_and_joiner(40, hook=throttled, starts=20)
    world.run()
    told = re.search(
        r"cannot catch up.* at (\S+) Mbit/s.* more than (\S+)\. ", " ".join(joiner.said)
    )
    assert float(told[2]) > 1.5 * float(told[1]) > 0
