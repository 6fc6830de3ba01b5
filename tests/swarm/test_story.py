"""An organiser's month in one minute, with the real trainer and the real commands."""

import json
import os
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

from sparseloco_jax import cli, swarm
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.protocol import evidence, records, walk
from sparseloco_jax.swarm.protocol.round import Round
from sparseloco_jax.swarm.worker import Saver
from sparseloco_jax.training.storage import checkpoints, folder
from tests.swarm.processes import Swarm, ended, wait_until
from tests.training.tiny import SETTINGS, TEXT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("swarm")]
NAMES = "ada", "bea", "killed", "late", "copier"


def command(*arguments):
    cli.main(list(map(str, arguments)))


def peer(url, place, name, dies_in):
    """Sends a round's payload only once the test has opened that round's gate."""
    upload, join, save = Round._upload, Round.join, Saver.save

    def copying(self, hosts, pending):
        store = self.parts.store
        if pending.round == 1:
            (place / f"{name}-in-1").touch()
            wait_until(lambda: store.keys("rounds/1/payloads"))
            header = records.parse(
                store.get(store.keys("rounds/1/payloads")[0])[:-1], records.Header
            )
            keys = (records.part_key(1, header.offer.peer, part) for part in header.parts[1:])
            self.anchor.dumps = lambda _: [b"", *map(store.get, keys)]
        pending = save(self, hosts, pending)
        vars(self.anchor).pop("dumps", None)
        return pending

    def gated(self, pending):
        (place / f"{name}-in-{pending.round}").touch()
        wait_until((place / f"gate-{pending.round}").exists)
        yield from upload(self, pending)
        if pending.round == dies_in:
            os.kill(os.getpid(), signal.SIGKILL)

    def arriving(self, where):
        wait_until(lambda: name != "late" or (place / "ada-in-3").exists())
        return join(self, where)

    Round._upload, Round.join, Saver.save = gated, arriving, copying if name == "copier" else save
    own = "--key", place / f"{name}.pem", "--out", place / name, "--checkpoint.every", 1000
    command("swarm", "join", url, *own, "--log.sample-tokens", 0, "--log.eval-every", 4)


def test_five_peers_are_steered_to_one_checksum(url, tmp_path, capsys, request):
    key = "--key", tmp_path / "ada.pem"
    rules = "--grace", 2, "--slots", 5, "--milestone-every", 2, "--snapshot-every", 2
    run = SETTINGS, "--data.path", TEXT, "--steps", 18, "--compress.bits", 1
    command("swarm", "init", url, *run, *rules, *key)
    lines = [f"{swarm.keygen(tmp_path / f'{name}.pem')} {name}\n" for name in NAMES]
    (tmp_path / "keys.txt").write_text("".join(lines))
    command("swarm", "admit", url, tmp_path / "keys.txt", *key)

    def arrive(round, *names):
        for name in names:
            wait_until(lambda name=name: (tmp_path / f"{name}-in-{round}").exists() or failed())
        assert not failed()

    def failed():
        return [name for name, process in peers.items() if (process.exitcode or 0) > 0]

    def release(*rounds):
        for round in rounds:
            (tmp_path / f"gate-{round}").touch()

    with Swarm(url, tmp_path) as running:
        peers = {
            n: running.run(peer, url, tmp_path, n, 1 if n == "killed" else None) for n in NAMES
        }
        for round in 0, 1:
            arrive(round, "ada", "bea", "killed", "copier")
            release(round)
        assert ended(peers["killed"]) == -signal.SIGKILL
        arrive(2, "ada", "bea", "copier")
        command("swarm", "revoke", url, "copier", *key)
        peers.pop("copier").kill()
        command("swarm", "amend", url, "--outer.learning-rate", 0.5, "--compress.k", 64, *key)
        peers["killed"] = running.run(peer, url, tmp_path, "killed", None)
        release(2)
        arrive(3, *peers)
        release(3)
        arrive(4, *peers)
        command("swarm", "rollback", url, "--round", 2, *key)
        release(4)
        arrive(5, *peers)
        command("swarm", "amend", url, "--steps", 24, "--sync-every", 5, "--outer.keep", 96, *key)
        for round in range(5, 9):  # Steps 6 to 9, and three rounds of five.
            arrive(round, *peers)
            release(round)
        assert [ended(process) for process in peers.values()] == [0] * 4

    metrics = {name: folder.read_metrics(tmp_path / name) for name in peers}
    assert len({(m[-1]["round"], m[-1]["step"], m[-1]["checksum"]) for m in metrics.values()}) == 1
    assert [m["step"] for m in metrics["ada"]] == [3, 6, 9, 12, 6, 9, 14, 19, 24]
    checksum = {m["round"]: m["checksum"] for m in metrics["ada"]}
    assert checksum[5] == checksum[2] != checksum[4]
    assert metrics["ada"][3]["bytes_sent"] < 0.75 * metrics["ada"][2]["bytes_sent"]
    store = open_store(url)
    assert store.run(evidence.attempts(store.log, 8)).manifests[0].average
    assert store.run(walk.open_round(store.log)).number == 9
    [left_out] = [
        e
        for e in store.run(evidence.attempts(store.log, 1)).manifests[0].exclusions
        if "copy" in e.reason
    ]
    assert store.log.members.name(left_out.peer) == "copier"

    for round in 2, 5, 9:
        command("export", url, "--round", round, "--out", tmp_path / f"export-{round}")
    two, five, nine = (
        load_file(next(tmp_path.glob(f"export-{n}/*.safetensors"))) for n in (2, 5, 9)
    )
    assert all(np.array_equal(two[name], five[name]) for name in two)
    assert not any(np.array_equal(two[name], nine[name]) for name in two)
    assert checkpoints.load_anchor(tmp_path / "late", number=9)[2].step == 24

    capsys.readouterr()
    command("swarm", "verify", url, "--json")
    assert json.loads(capsys.readouterr().out)["damaged"] == {}
    command("report", url, "--out", tmp_path / "page.html")
    tab = request.getfixturevalue("tab")
    tab.goto((tmp_path / "page.html").as_uri())
    tab.wait_for_selector("body[data-round='9']")
    page = tab.inner_text("body")
    events = *NAMES, "copy", "outer.learning_rate 1.0 → 0.5", "back to round 2", "steps 18 → 24"
    assert [event for event in events if event not in page] == []
