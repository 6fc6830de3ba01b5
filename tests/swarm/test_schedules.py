"""The protocol and the real anchor under hundreds of seeded schedules."""

import pytest

from sparseloco_jax.swarm.protocol.round import Round
from tests.swarm.simulation import THINNED, World

FAULTS = {"failures": 0.05, "stalls": 0.004, "crashes": 0.006}


def chaos(seed, decays=0, terms=()):
    quorum = 1 if seed % 5 == 0 else 2
    world = World(seed, real=not terms, terms=terms, rounds=5, quorum=quorum, cap=3, **FAULTS)
    pick = world.random
    if seed % 4 == 0:
        start = pick.uniform(0, 60)
        world.outage = start, start + 60
    for n in range(pick.randint(2, 4)):
        world.add(
            f"p{n}",
            starts=pick.choice([0, 0, pick.uniform(0, 80)]),
            step=pick.choice([0.2, 0.2, 0.25, 1.5]),
            offset=pick.choice([-3600, 0, 3600]),
            seals=n == 0 or pick.random() < 0.7,
        )
    for _ in range(decays):
        world.at(pick.uniform(0, 40), world.decay)
    return world.run(until=3000 if decays else 10**5)


def assert_rows_are_read_once(world):
    """A row is read again only if its reader was away for a round before its payload counted."""
    made = [(n.made_in[u], n.rows_in[u], n.key.public) for n in world.nodes for u in n.made]
    assert len({(round, row) for round, row, _ in made}) == len(made)
    counted = {(m.round, c.offer.peer) for m in world.manifests() for c in m.contributions}
    rows = [row for round, row, peer in made if (round, peer) in counted]
    assert len(set(rows)) == len(rows)


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(50, 300, 50))]
)
def test_peers_agree_and_no_update_is_lost_or_applied_twice(first):
    for seed in range(first, first + 50):
        try:
            assert_rows_are_read_once(chaos(seed).check())
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (25, 50, 75))]
)
def test_rot_and_loss_are_mended_or_named_and_never_taken_for_history(first):
    finished = 0
    for seed in range(first, first + 25):
        try:
            finished += chaos(seed, decays=5).check_despite_damage()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    assert finished >= 10


@pytest.mark.parametrize("first", [0, pytest.param(20, marks=pytest.mark.slow)])
def test_a_thinned_average_too_is_agreed_on_and_its_rest_refunded_once(first):
    worlds = [chaos(seed, terms=THINNED).check() for seed in range(first, first + 20)]
    assert any(b'"cosigned"' in data for world in worlds for data in world.objects.values())
    damaged = (chaos(seed, decays=5, terms=THINNED) for seed in range(first, first + 10))
    assert sum(world.check_despite_damage() for world in damaged) >= 4


def test_a_seed_replays_exactly():
    assert chaos(3).objects == chaos(3).objects != chaos(4).objects


def test_the_check_notices_a_peer_that_keeps_an_unused_payload_out_of_its_buffer(monkeypatch):
    outcome = Round.outcome
    monkeypatch.setattr(Round, "outcome", lambda self, pending, _: outcome(self, pending, 2**16))
    with pytest.raises(AssertionError):
        [chaos(seed).check() for seed in range(20)]
