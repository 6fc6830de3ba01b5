"""What a sealer makes of payloads: copies, spikes, norms, claims of tokens and scores."""

import numpy as np
import pytest

from scripts.benchmarking.made_up import Scribe, admit, key_of
from sparseloco_jax.swarm.anchor import measuring
from sparseloco_jax.swarm.protocol import screening, tickets
from sparseloco_jax.swarm.protocol.actions import Score
from sparseloco_jax.swarm.protocol.records import ONE, Header, Offer
from sparseloco_jax.swarm.protocol.scores import Scores
from sparseloco_jax.swarm.protocol.scoring import COUNTED, Scorer
from sparseloco_jax.swarm.protocol.verdicts import SCORE_STEP, Delivery, Measure, norm_of

SIZE, SENT = 2**17, 4096


def update(seed, like=None, share=0.0, *, copied=False):
    """SENT values of ±1 or ±2, of which a share are where `like` has its own."""
    rng, values = np.random.default_rng(seed), np.zeros(SIZE, np.float32)
    own = rng.choice(np.float32([-2, -1, 1, 2]), SIZE)
    if like is not None:
        places = rng.permutation(np.flatnonzero(like))[: int(share * SENT)]
        values[places] = (like if copied else own)[places]
    places = rng.permutation(np.flatnonzero(values == 0))[: SENT - np.count_nonzero(values)]
    values[places] = own[places]
    return values


def measured(values):
    """In NumPy. A payload with every index is known by those of its large values."""
    squares = np.square(np.float64(values))
    sent = np.flatnonzero(squares > 4 * squares.mean())
    sums = (int(x.sum() * 2.0 ** (40 * n)) for n, x in enumerate([squares, squares**2], 1))
    sketch = measuring.sketch(sent, values[sent], 0, salt=1)
    return Measure(next(sums), (float(np.abs(values).max()),), next(sums), sketch)


class Sealer:
    """`a` is the founder, and with `sealers` alone may seal. The loss is the distance to `goal`."""

    def __init__(self, quorum=1, goal=None, sealers="", **settings):
        self.scribe, self.round = Scribe(list("abcde"), quorum=quorum, **settings), 0
        for name in "bcde":
            admit(self.scribe.store, key_of("a"), key_of(name).public, seals=name in sealers)

        self.scorer, self.goal = Scorer(scores=goal is not None), goal

    def judge(self, unseen=(), tokens=(), lengths=(), **updates):
        """Peers send in the order given. Gives the reasons, and who counts."""
        store, log, verdicts, goal = self.scribe.store, self.scribe.log, {}, self.goal
        name = log.members.name

        def gains(tried):
            steps = (SCORE_STEP * clip / ONE * updates[name(h.offer.peer)] for h, clip in tried)
            return [float(goal @ goal - np.sum(np.square(goal - step))) for step in steps]

        self.scorer.follow(self.round, verdicts)
        for who, values in updates.items():
            run, key, claim = log.terms.id, key_of(who), dict(tokens).get(who, 100)
            offer = Offer(
                run, self.round, run, 1, key.public, run, claim, 1, 0, 0, (), dict(lengths).get(who)
            )
            store.run(tickets.take(offer))
            if who not in unseen:
                verdicts[key.public] = Delivery(Header(*offer.signed(key), ()), measured(values))
        deliveries = [verdicts[peer] for peer in sorted(verdicts)]
        steps = self.scorer.assess(log.rules(self.round), log.members, deliveries, log.terms.start)
        found = store.run(steps, {Score: gains})
        self.round, self.trusted = self.round + 1, name(found.trusted)
        self.last = {name(c.offer.peer): c for c in found.contributions}
        counted = sorted(name for name, c in self.last.items() if c.weight)
        return {name(peer): reason for peer, reason in found.notes}, "".join(counted)


@pytest.mark.parametrize("share", [0.1, 0.5, 1.0])
@pytest.mark.parametrize("copied", [False, True])
def test_sketches_estimate_the_indices_in_common_and_how_the_values_agree(share, copied):
    pair = update(0), update(1, update(0), share, copied=copied)
    alike = screening.likeness(*(measured(x) for x in pair))
    assert alike.indices == pytest.approx(share, abs=0.1)
    assert alike.values > 0.7 if copied else alike.values < 0.5


@pytest.mark.parametrize(("share", "unlike"), [(0, True), (0.2, True), (0.8, False), (1, False)])
def test_a_first_look_passes_over_honest_payloads_and_no_replay(share, unlike):
    for seed in range(1, 6):
        pair = update(0), update(seed, update(0), share, copied=True)
        assert screening.plainly_unlike(*map(measured, pair)) == unlike


@pytest.mark.parametrize("share", [1.0, 0.7])
@pytest.mark.parametrize(("original", "copier"), ["ab", "ba"])
def test_the_later_of_two_alike_payloads_is_the_copy(original, copier, share):
    jitter = np.random.default_rng(0).normal(1, 0.05, SIZE).astype(np.float32)
    pair = {original: update(0), copier: -1.1 * jitter * update(1, update(0), share, copied=True)}
    reasons, counted = Sealer().judge(c=update(2), **pair, d=update(3))
    assert (list(reasons), counted) == ([copier], original + "cd")
    assert reasons[copier].endswith(f"with {original}'s payload of round 0")


@pytest.mark.parametrize("names", ["ab", "abc", "abcd"])
@pytest.mark.parametrize("common", [0, 1, 10])
@pytest.mark.parametrize("noise", [False, True])
def test_the_same_indices_make_no_copies_whatever_another_peer_sends(names, common, noise):
    sealer, first = Sealer(), update(0)
    for round in range(3):
        seeds = enumerate(names, 1 + 10 * round)
        updates = {name: common * first + update(n, first, 1) for n, name in seeds}
        updates |= {"e": update(100 + round)} if noise else {}
        assert sealer.judge(**updates) == ({}, "".join(updates))


def test_whoever_copies_a_late_payload_cannot_have_its_owner_blamed():
    sealer = Sealer()
    sealer.judge(unseen="a", a=update(0), b=update(1), c=update(2))
    assert "a" not in sealer.judge(b=update(0), a=update(0), c=update(3))[0]


def test_whoever_keeps_a_ticket_out_of_the_lists_cannot_have_its_owner_blamed():
    sealer = Sealer()
    sealer.scribe.objects |= {f"rounds/0/tickets/{n}": b"junk" for n in range(tickets.TRIES)}
    run, copier = sealer.scribe.log.terms.id, key_of("b").public
    sealer.scribe.store.run(tickets.take(Offer(run, 0, run, 1, copier, run, 1, 1, 0, 0)))
    assert sealer.judge(a=update(0), b=update(0), c=update(1)) == ({}, "abc")


def test_honest_payloads_may_all_have_much_in_common():
    updates = {name: update(n + 1, update(0), 0.8, copied=True) for n, name in enumerate("abcd")}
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
    assert reasons["c"].startswith("concentrated: its norm lies in about 4 weights")
    assert (list(reasons), counted) == (["c"], "ab")
    assert list(Sealer().judge(a=update(0), c=spike)[0]) == ["c"]


def test_one_broad_payload_does_not_make_another_look_concentrated():
    assert Sealer().judge(a=update(0), b=np.full(SIZE, 0.1, np.float32)) == ({}, "ab")


@pytest.mark.parametrize("honest", ["a", "ab", "abc", "abcd"])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize("claim", [1, 100, 10**15])
def test_one_peers_norm_and_claim_neither_shrink_the_others_nor_go_unbounded(honest, scale, claim):
    sealer, updates = Sealer(), {name: update(n) for n, name in enumerate(honest)}
    sealer.judge(tokens={"e": claim}, **updates, e=scale * update(9))
    assert {(sealer.last[name].weight, sealer.last[name].clip) for name in honest} == {(ONE, ONE)}
    assert scale * sealer.last["e"].clip / ONE <= (8.2 if claim > 100 else 2.05)
    assert sealer.last["e"].weight / ONE <= 2.05 * scale


def test_not_even_the_founders_claim_leaves_another_peer_without_weight():
    sealer = Sealer()
    sealer.judge(tokens={"a": 10**15}, a=update(0), b=update(1))
    assert (sealer.last["b"].weight, sealer.last["b"].clip) == (ONE // 4, ONE)


@pytest.mark.parametrize("sealers", ["", "b"])
@pytest.mark.parametrize(("founder", "other"), [(1e-2, 1), (1, 1e-2), (1, 1e2), (1e2, 1)])
def test_of_two_norms_that_lie_far_apart_the_loss_tells_which_is_right(founder, other, sealers):
    goal = update(0)
    a, b = (update(n, goal, 0.8, copied=True) for n in (1, 2))
    sealer = Sealer(goal=goal, sealers=sealers)
    sealer.judge(a=founder * a, b=other * b)
    applied = [x * sealer.last[n].clip / ONE for n, x in zip("ab", (founder, other), strict=True)]
    assert applied == pytest.approx([min(founder, 2), min(other, 2)], rel=0.03)


@pytest.mark.parametrize(
    ("sealers", "score", "counted"),
    [("", None, "a"), ("b", None, "ab"), ("b", True, "a"), ("", False, "ab")],
)
def test_payloads_are_scored_by_default_if_a_peer_that_may_not_seal_sends(sealers, score, counted):
    goal = update(0)
    sealer = Sealer(goal=goal, sealers=sealers, score=score)
    assert sealer.judge(a=goal, b=-update(1, goal, 0.5, copied=True))[1] == counted


def test_an_unlucky_score_does_not_let_a_tiny_payload_clip_the_founders():
    sealer, goal = Sealer(goal=update(0)), update(0)
    for round, luck in enumerate([0.6, 0.3, 0.7, 0.3, 0.6, 0]):
        tiny = update(50 + round, goal, 0.5, copied=True) / 100
        sealer.judge(a=update(10 + round) + luck * goal, b=tiny)
        assert sealer.last["a"].clip == ONE
    assert sealer.last["a"].score < 0 < sealer.last["b"].score


def doubted(*rounds):
    scores = Scores()
    owed = dict.fromkeys("abcde", 1)
    gains = (dict(zip("abcde", x, strict=False)) for x in rounds)
    return [scores.doubted(n, by_peer, owed, "a") for n, by_peer in enumerate(gains)]


def test_noise_is_left_out_but_no_short_round_and_nobody_for_anothers_high_score():
    sealer = Sealer(goal=(goal := update(0)))
    for round in range(3):
        a, b, c = (update(10 * round + n, goal, 0.5, copied=True) for n in (1, 2, 3))
        assert sealer.judge(a=a, b=b, c=c / 30, d=update(99 + round) / 2, e=goal * (round == 1))[
            1
        ].startswith("abc")
        assert sealer.last["d"].weight == 0
    assert doubted(*[[1, 1e3]] * 9) == [[]] * 9


def test_a_good_record_excuses_a_low_score_but_no_harmful_one_and_no_run_of_them():
    def left_out(*gains):
        return [bool(found) for found in doubted(*([1, 1, gain] for gain in gains))]

    assert left_out(-0.1, -0.1) == [True, True]
    assert left_out(1, 1, -0.1, 1, -2) == [False, False, False, False, True]
    assert left_out(*[1] * 9, *[-0.1] * 4)[-4:] == [False, False, True, True]


@pytest.mark.parametrize("peers", [2, 3, 5])
@pytest.mark.parametrize("mean", [2, 1, 0, -1])
def test_honest_scores_that_are_mostly_chance_are_seldom_held_against_a_peer(peers, mean):
    gains = np.random.default_rng(0).normal(mean, 1, (400, peers))
    assert sum(map(len, doubted(*gains.tolist()))) / gains.size < 0.01
    gains[:, -1] -= 10
    assert sum(map(len, doubted(*gains.tolist()))) > 0.95 * len(gains)


@pytest.mark.parametrize(("founder", "claimed", "trusted"), [(1, 0.01, "a"), (0.01, 1, "b")])
def test_under_a_stride_the_other_of_two_wins_a_longer_step_and_no_shorter_one(
    founder, claimed, trusted
):
    sealer = Sealer(goal=update(0) + update(1), config={"outer_stride": 1.5})
    a, b = founder * update(0), 3 * update(1)
    lengths = {"a": norm_of(measured(a).squares), "b": claimed * norm_of(measured(b / 3).squares)}
    sealer.judge(a=a, b=b, lengths=lengths)
    assert sealer.trusted == trusted
