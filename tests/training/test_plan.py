import dataclasses
import json
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from sparseloco_jax import cli, settings
from sparseloco_jax.cli.settings import parse_config
from sparseloco_jax.errors import UserError
from sparseloco_jax.models.sharding import Ways
from sparseloco_jax.training import advice, layouts
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import MeshLayout, misfit, ways_of
from sparseloco_jax.training.plan import (
    Hardware,
    choose_layout,
    estimate,
    step_seconds,
    suggest,
)
from sparseloco_jax.training.presets import load_config

PAPER, WEIGHTS = load_config("llama-512m"), 512_398_848
HARDWARE, LAYOUT = Hardware(step_seconds=2.0, link_mbps=1000.0), MeshLayout(8, Ways(fsdp=2))


def test_times_follow_from_a_gather_and_a_ring():
    sparse, diloco, eight_bit, ddp = estimate(PAPER, HARDWARE, LAYOUT)
    assert eight_bit.bytes_per_round == pytest.approx(WEIGHTS, rel=0.01)
    uneven = estimate(PAPER, dataclasses.replace(HARDWARE, up_mbps=100.0), LAYOUT)[0]
    assert uneven.seconds_per_sync == pytest.approx(10 * sparse.seconds_per_sync)
    assert sparse.bytes_received_per_round == 7 * sparse.bytes_per_round
    # A full chunk is 148 bytes at k = 128, and the link moves 125 MB a second.
    assert sparse.bytes_per_round == pytest.approx(WEIGHTS / 4096 * 148, rel=0.01)
    assert sparse.seconds_per_sync == pytest.approx(7 * sparse.bytes_per_round / 125e6)
    assert (diloco.bytes_per_round, ddp.bytes_per_round) == (4 * WEIGHTS, 15 * 4 * WEIGHTS)
    ring = 2 * 7 / 8 * 4 * WEIGHTS / 125e6
    assert diloco.training_share == pytest.approx(30 / (30 + ring))
    assert ddp.training_share == pytest.approx(2 / (2 + ring))
    # Anchor, error, weights, two moments and the gradients' running sum, over two devices.
    assert sparse.state_bytes_per_device == pytest.approx(6 * 4 * WEIGHTS / 2, rel=1e-3)


def test_bytes_are_within_2_percent_of_what_sharded_replicas_send():
    config = dataclasses.replace(PAPER, replicas=2)
    engine = Engine(config, Mesh(np.reshape(jax.devices(), (2, 4)), ("replica", "fsdp")))
    planned = estimate(config, HARDWARE, MeshLayout(2, Ways(fsdp=4)))[0].bytes_per_round
    assert planned == pytest.approx(engine.exchange_bytes(), rel=0.02)


def test_a_step_is_about_six_operations_per_weight_and_token():
    tokens = 8 * 256 * 2048
    seconds = step_seconds(PAPER, Hardware(device_tflops=100.0), LAYOUT)
    assert seconds == pytest.approx(6 * WEIGHTS * tokens / (16 * 100e12), rel=0.05)


@pytest.mark.parametrize("replicas", [8, 200])
def test_a_thinned_download_does_not_grow_with_the_replicas(replicas):
    config = settings.updated(PAPER, {"replicas": replicas, "outer": {"keep": 256}})
    received = estimate(config, HARDWARE, LAYOUT)[0].bytes_received_per_round
    # Of each chunk, a payload of 148 bytes and an average of 324, less the replica's own share.
    assert received == pytest.approx(WEIGHTS / 4096 * 472 * (1 - 1 / replicas), rel=0.01)


@pytest.mark.parametrize(
    ("mbps", "choice", "reached"),
    [
        (1000, (15, 128, 0), True),
        (200, (15, 64, 0), True),
        (130, (15, 64, 256), True),
        (1, (100, 80, 320), False),
    ],
)
def test_a_slower_link_gets_fewer_entries_and_then_longer_rounds(mbps, choice, reached):
    best = suggest(PAPER, dataclasses.replace(HARDWARE, link_mbps=mbps), LAYOUT)
    assert (best.sync_every, best.k, best.keep) == choice
    assert (best.training_share >= 0.9, best.overlap) == (reached, False)


def test_a_swarm_hides_its_exchange_behind_the_steps_in_as_many_fragments_as_it_can_afford():
    def in_swarm(config):
        return advice.Seconds(20 + config.fragments, config.fragments)

    best = suggest(PAPER, HARDWARE, LAYOUT, in_swarm)
    assert best[:6] == (15, 128, 0, 2, True, 30 / 32)


@pytest.mark.parametrize("steps", [20, 200, 500, 1500])
def test_no_link_is_so_slow_that_a_handful_of_rounds_is_advised(steps):
    short = dataclasses.replace(PAPER, steps=steps)
    best = suggest(short, dataclasses.replace(HARDWARE, link_mbps=0.01), LAYOUT)
    assert steps / best.sync_every >= 15
    assert 8 * -(-steps // best.sync_every) * best.k >= 3.75 * 4096


def test_the_plan_gives_the_rules_settings_and_warns_of_a_run_that_sends_too_little(capsys):
    def planned(*flags):
        cli.main(["plan", "--json", "--step-seconds", "1", *flags])
        printed = capsys.readouterr()
        return json.loads(printed.out)["suggestion"], " ".join(printed.err.split())

    best, warnings = planned()
    assert (best["decay"], best["step_ahead"], warnings) == (0.85, 0.3, "")
    assert "too few rounds (2)" in planned("--replicas", "64", "--sync-every", "450")[1]
    assert "Raise it to 64" in planned("--compress.k", "8")[1]


def test_70b_is_planned_with_no_weights_on_the_fewest_devices_that_hold_it(capsys):
    before = sum(array.nbytes for array in jax.live_arrays())
    cli.main(["plan", "llama-70b", "--device-gb", "95"])
    assert sum(array.nbytes for array in jax.live_arrays()) < before + 10**6
    assert "70,553,706,496 weights, 2 replicas, 64 devices" in capsys.readouterr().out


def test_devices_that_do_not_fit_are_refused_or_warned_of(capsys):
    with pytest.raises(UserError, match="--devices 8"):
        choose_layout(PAPER, Hardware(devices=5))
    with pytest.raises(UserError, match="link_mbps"):
        Hardware(link_mbps=0)
    cli.main(["plan", "llama-8b", "--devices", "4"])
    assert "would not fit" in capsys.readouterr().err


def test_a_swarm_is_planned_with_separate_speeds_up_and_down(capsys):
    def planned(*flags):
        cli.main(["plan", "llama-512m", "--swarm", "--json", "--link-mbps", "100", *flags])
        return json.loads(capsys.readouterr().out)["swarm"]

    peer = planned("--up-mbps", "20", "--step-seconds", "10")
    assert peer["payload_bytes"] == pytest.approx(WEIGHTS / 4096 * 148, rel=0.01)
    assert peer["upload_seconds"] == pytest.approx(peer["payload_bytes"] / 2.5e6, rel=0.1)
    assert peer["download_seconds"] == pytest.approx(7 * peer["payload_bytes"] / 12.5e6, rel=0.1)
    assert peer["join_seconds"] > 4 * WEIGHTS / 12.5e6
    # In copies of the weights, a journal is 3, a checkpoint 4, and a snapshot 1.
    assert peer["memory_per_host"] == pytest.approx((3 + 4) * 4 * WEIGHTS, rel=0.05)
    assert peer["disk_per_host"] == pytest.approx((2 * 3 + 4 * 4 + 2) * 4 * WEIGHTS, rel=0.05)
    starved = planned("--link-mbps", "1", "--up-mbps", "1e6", "--step-seconds", "1e-6")
    assert starved["join_seconds"] is None
    many = planned("--replicas", "200", "--step-seconds", "3")
    copying = 19 * (many["upload_seconds"] + many["payload_bytes"] / 12.5e6)
    assert many["sealer_seconds"] == pytest.approx(copying + 37 * 4, rel=0.02)
    thin = planned("--replicas", "200", "--outer.keep", "256", "--sealer-mbps", "1000")
    assert thin["download_bytes"] == pytest.approx(WEIGHTS / 4096 * 324, rel=0.01)
    through_sealer = (19 * thin["payload_bytes"] + thin["download_bytes"]) / 125e6
    assert through_sealer < thin["thinning_seconds"] < 3 * through_sealer


@pytest.mark.slow
def test_the_proposal_is_a_step_that_train_takes_and_that_fits(capsys):
    def proposed(preset, devices):
        cli.main(["plan", preset, "--replicas", "1", "--devices", str(devices)])
        [flags] = re.findall("For the step: (.*)", capsys.readouterr().out)
        config = parse_config([preset, "--replicas", "1", *flags.split()], "train")
        layout = MeshLayout(1, ways_of(config))
        assert misfit(config, devices, layout.ways, None) is None
        assert sum(layouts.memory(config, layout)) < 64e9
        return layout.ways, config.model.recompute

    assert proposed("llama-8b", 8) == (Ways(fsdp=8), "cheap")
    assert proposed("qwen3-30b-a3b", 32)[0].expert > 1
