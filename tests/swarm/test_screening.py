"""Copies, concentrated payloads, and the tickets that tell an original from its copy."""

import numpy as np
import pytest

from sparseloco_jax.swarm.protocol import screening
from sparseloco_jax.swarm.protocol.records import Header, Offer
from sparseloco_jax.swarm.protocol.scoring import COUNTED, Scorer
from sparseloco_jax.swarm.protocol.verdicts import Delivery
from sparseloco_jax.swarm.state import aggregate
from sparseloco_jax.swarm.store import tickets
from tests.swarm.histories import Scribe
from tests.swarm.simulation import key_of

SIZE, SENT = 2**17, 4096


def update(seed, like=None, share=0.0):
    """SENT values of 1, of which a share are where `like` has them."""
    rng, values = np.random.default_rng(seed), np.zeros(SIZE, np.float32)
    if like is not None:
        values[rng.permutation(np.flatnonzero(like))[: int(share * SENT)]] = 1
    values[rng.permutation(np.flatnonzero(values == 0))[: SENT - int(values.sum())]] = 1
    return values


class Sealer:
    def __init__(self, quorum=1):
        self.scribe, self.round = Scribe(list("abcde"), quorum=quorum), 0
        self.scorer = Scorer(None, lambda round: tickets.order(self.scribe.store, round))

    def judge(self, unseen=(), **updates):
        """Peers send in the order given. Gives the reasons, and who counts."""
        charter, verdicts = self.scribe.charter, {}
        self.scorer.follow(self.round, verdicts)
        for name, values in updates.items():
            run, peer = charter.terms.id, key_of(name).public
            tickets.take(
                charter.store, offer := Offer(run, self.round, run, 1, peer, run, 1, 1, 0, 0)
            )
            if name not in unseen:
                verdicts[peer] = Delivery(
                    Header(1, offer, "", ()), aggregate.measure([values]), None
                )
        deliveries, name = [verdicts[peer] for peer in sorted(verdicts)], charter.members.name
        found = self.scorer.assess(charter.rules(self.round), charter.members, deliveries)
        self.round += 1
        counted = sorted(name(c.offer.peer) for c in found.contributions if c.weight)
        return {name(peer): reason for peer, reason in found.notes}, "".join(counted)


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_sketches_estimate_the_indices_in_common(share):
    measures = (aggregate.measure([x]) for x in (update(0), update(1, update(0), share)))
    assert screening.shared(*measures) == pytest.approx(share, abs=0.1)


@pytest.mark.parametrize("share", [1.0, 0.7])
@pytest.mark.parametrize(("original", "copier"), ["ab", "ba"])
def test_the_later_of_two_alike_payloads_is_the_copy(original, copier, share):
    pair = {original: update(0), copier: -1.1 * update(1, update(0), share)}
    reasons, counted = Sealer().judge(c=update(2), **pair, d=update(3))
    assert (list(reasons), counted) == ([copier], original + "cd")
    assert reasons[copier].endswith(f"with {original}'s payload of round 0")


def test_honest_payloads_may_all_have_much_in_common():
    updates = {name: update(n + 1, update(0), 0.8) for n, name in enumerate("abcd")}
    assert Sealer().judge(**updates) == ({}, "abcd")
    assert Sealer().judge(**updates, e=updates["a"])[1] == "abcd"


def test_a_copy_that_the_quorum_needs_is_recorded_and_counted():
    reasons, counted = Sealer(quorum=2).judge(a=update(0), b=update(0))
    assert (list(reasons), counted) == (["b"], "ab")
    assert reasons["b"].endswith(COUNTED)


def test_an_old_payload_is_a_copy_but_a_refunded_one_is_not():
    sealer = Sealer()
    sealer.judge(unseen="a", a=update(0), b=update(0), c=update(1), d=update(2))
    assert sealer.judge(a=update(0), b=update(3), c=update(1), d=update(1))[1] == "abc"


def test_a_norm_in_a_few_weights_is_left_out():
    spike = update(2) / 100
    spike[:4] = 32
    reasons, counted = Sealer().judge(a=update(0), b=update(1), c=spike)
    assert reasons == {"c": "concentrated: its norm lies in about 4 weights, the median in 4,096"}
    assert counted == "ab"
