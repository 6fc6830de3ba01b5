"""What an exchange costs one real peer, among contributors whose payloads are made beforehand.

python scripts/bench_swarm.py cost [--millions 100] [--rounds 11] [--contributors 20]
python scripts/bench_swarm.py peers [--millions 8] [--rounds 11] [--count 20]
python scripts/bench_swarm.py hosts
unshare --net python scripts/bench_swarm.py link
unshare --net python scripts/bench_swarm.py strangers [--keep 256]

`peers` runs all of them, on a directory. The others need SeaweedFS's `weed`, and the last two
also root and iproute2. A billion weights need 20 GB. Only `strangers` has a stride.
"""

import contextlib
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tyro
from benchmarking import links, seaweed, swarm_peer
from benchmarking.open_swarm import OpenSeaweed
from benchmarking.swarm_crowd import Crowd

from sparseloco_jax import swarm
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.trainer import plan
from sparseloco_jax.training.plan import PeerResources

SCRIPTS = Path(__file__).parent
Facts = dict[str, Any]
_numbers = itertools.count(1)
_PIPES: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


@contextlib.contextmanager
def _server(address: str = "127.0.0.1") -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        seaweed.Seaweed(Path(scratch), address) as server,
    ):
        os.environ.update(server.environment, PYTHONPATH=f"{SCRIPTS.parent}:{SCRIPTS}")
        yield Path(scratch)


def _command(url: str, folder: Path, *rest: Any) -> list[str]:
    return [sys.executable, "-m", "benchmarking.swarm_peer", json.dumps([url, str(folder), *rest])]


def _order(processes: list[subprocess.Popen], *order: Any) -> list[Facts]:
    for process in processes:
        print(json.dumps(order), file=process.stdin, flush=True)
    return _answers(processes)


def _answers(processes: list[subprocess.Popen]) -> list[Facts]:
    lines = (next(x for x in process.stdout if x.startswith("=")) for process in processes)
    return [json.loads(line[1:]) for line in lines]


class Trial:
    """A new swarm, and its one real peer."""

    def __init__(self, scratch: Path, crowd: Crowd) -> None:
        self._name, self._crowd, self._round = str(next(_numbers)), crowd, 0
        self._url, self._folder = f"s3://swarm/{self._name}", scratch / self._name
        self._hosts: list[subprocess.Popen] = []
        count = len(crowd.keys) + 1
        self.start()
        [self.founding] = self.order("create", {"quorum": count, "grace": 3600, "clip": 1000}, 0)
        self.kill()
        crowd.enter(self._url, self._folder / "key.pem")

    def start(self, hosts: int = 1, kbit: tuple[int, int] | None = None) -> None:
        [port] = seaweed.free_ports(1)
        for host in range(hosts):
            command = _command(self._url, self._folder, self._crowd.shapes, host, hosts, port)
            self._hosts.append(
                links.behind(next(_numbers), *kbit, command, stdout=subprocess.PIPE)
                if kbit
                else subprocess.Popen(command, **_PIPES)
            )

    def kill(self) -> None:
        while self._hosts:
            (host := self._hosts.pop()).kill()
            host.wait()

    def order(self, *order: Any) -> list[Facts]:
        """Each host's answer."""
        return _order(self._hosts, *order)

    def round(self) -> list[Facts]:
        self._crowd.contribute(self._round)
        answers = self.order("round")
        assert self._crowd.used(self._round) == len(self._crowd.keys) + 1, "Some were left out."
        self._round += 1
        return [facts | {"cpu": facts["cpu"] - facts["training_cpu"]} for facts in answers]


def _show(name: str, facts: Facts, weights: int) -> None:
    facts = facts | {"average": facts.get("average", 0) - facts.get("hash", 0)}
    stages = (s for s in ["compress", *swarm_peer.STAGES] if facts.get(s, 0) > 0)
    print(
        f"{name}: {facts['seconds']:.1f} s, {facts['cpu']:.2f} CPU-s, {facts['requests']:.0f} "
        f"requests, {facts.get('bytes', 0) / 1e6:.0f} MB down, {facts['memory'] / weights:.1f} "
        f"bytes a weight at most so far. {', '.join(f'{s} {facts[s]:.1f}' for s in stages)}",
        flush=True,
    )


def _crowd(millions: int, contributors: int) -> tuple[Crowd, int]:
    weights = sum(map(math.prod, shapes := swarm_peer.shapes_of(millions)))
    print(f"{weights:,} weights, {contributors} contributors, k = 64", flush=True)
    return Crowd(shapes, contributors - 1), weights


def cost(millions: int = 100, rounds: int = 11, contributors: int = 20) -> None:
    """Founding, a join, a first round that compiles, `rounds` more, a kill and a restart."""
    crowd, weights = _crowd(millions, contributors)
    # Where memory holds both, the two take turns, so that a slow spell hits them alike.
    collective, syncs = crowd.collective() if millions <= 400 else None, []
    with _server() as scratch, contextlib.ExitStack() as stack:
        trial, spent = Trial(scratch, crowd), []
        stack.callback(trial.kill)
        _show("Founding", trial.founding, weights)
        trial.start()
        _show("Join", *trial.order("join"), weights)
        for number in range(1 + rounds):
            _show(f"Round {number}", last := trial.round()[0], weights)
            spent.append(last["cpu"])
            syncs += [collective()] if collective and number else []
        trial.kill()
        trial.start()
        _show("Restart", again := trial.order("join")[0], weights)
        assert again["checksum"] == last["checksum"]
    if not collective:
        collective = crowd.collective()
        syncs = [collective() for _ in range(3)]
    _compare(statistics.mean(spent[1:]), statistics.mean(syncs), weights)


def _compare(ours: float, theirs: float, weights: int) -> None:
    print(f"An exchange: {ours / weights * 1e9:.1f} CPU-s for a billion weights.")
    print(f"The collective: {theirs / weights * 1e9:.1f}. Ratio: {ours / theirs:.2f}.")


def peers(millions: int = 8, rounds: int = 11, count: int = 20) -> None:
    """Every contributor is a real peer that may seal, and the store is a directory."""
    crowd, weights = _crowd(millions, count)
    collective, spent, syncs = crowd.collective(), [], []
    os.environ["PYTHONPATH"] = f"{SCRIPTS.parent}:{SCRIPTS}"
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        url, folders = f"{scratch}/store", [Path(scratch, str(n)) for n in range(count)]
        commands = (_command(url, folder, crowd.shapes, 0, 1, 0) for folder in folders)
        running = [subprocess.Popen(command, **_PIPES) for command in commands]
        for process in running:
            stack.callback(process.kill)
        _order(running[:1], "create", {"quorum": count, "grace": 3600, "clip": 1000}, 0)
        for folder in folders:
            swarm.admit(
                url, swarm.keygen(folder / "key.pem"), key=folders[0] / "key.pem", seals=True
            )
        _order(running, "join")
        for number in range(1 + rounds):
            answers = _order(running, "round")
            assert len({facts.pop("checksum") for facts in answers}) == 1
            assert {facts["contributors"] for facts in answers} == {count}, "Some were left out."
            mean = {name: statistics.mean(x.get(name, 0) for x in answers) for name in answers[0]}
            spent.append(mean["cpu"] - mean["training_cpu"])
            _show(f"Round {number}, a peer", mean | {"cpu": spent[-1]}, weights)
            syncs += [collective() for _ in range(3)] if number else []
    _compare(statistics.mean(spent[1:]), statistics.mean(syncs), weights)


def codec(millions: int = 100) -> None:
    """The two forms of a payload."""
    crowd, weights = _crowd(millions, 2)
    for name, (seconds, size) in crowd.codec_seconds().items():
        each = f"{size / weights * 1e3:.1f} MB and {seconds / weights * 1e9:.2f} CPU-s"
        print(f"To write, read and check a payload, {name}: {each} for a billion weights.")


def hosts(millions: int = 800, rounds: int = 2, counts: tuple[int, ...] = (2, 4)) -> None:
    """What each of a peer's hosts spends, against an equal share of what one host does."""
    crowd, _ = _crowd(millions, 20)
    with _server() as scratch:
        for count in 1, *counts:
            trial = Trial(scratch, crowd)
            try:
                trial.start(count)
                trial.order("join")
                by_host = list(zip(*[trial.round() for _ in range(1 + rounds)][1:], strict=True))
            finally:
                trial.kill()
            spent = {
                "CPU time": [sum(facts["cpu"] for facts in own) for own in by_host],
                "memory": [own[-1]["memory"] for own in by_host],
                "download": [sum(facts["bytes"] for facts in own) for own in by_host],
            }
            if count == 1:
                alone, checksum = spent, by_host[0][-1]["checksum"]
            assert {own[-1]["checksum"] for own in by_host} == {checksum}
            for name, values in spent.items():
                shares = ", ".join(f"{value * count / alone[name][0]:.2f}" for value in values)
                print(f"{count} hosts, {name}: {shares} of a share", flush=True)


def link(millions: int = 100, down: int = 100, up: int = 22, rounds: int = 2) -> None:
    """`plan` against a peer on a link of these Mbit/s."""
    links.start_network()
    crowd, _ = _crowd(millions, 20)
    with _server(links.SERVER) as scratch:
        trial = Trial(scratch, crowd)
        try:
            trial.start(kbit=(1000 * down, 1000 * up))
            [join] = trial.order("join")
            later = [trial.round()[0] for _ in range(1 + rounds)][1:]
        finally:
            trial.kill()
    peer = PeerResources(host_cores=os.cpu_count())
    planned = plan.of_anchor(crowd.anchor, swarm.Settings(), 20, (down, up), peer, math.inf)
    for name, expected, found in (
        ("Exchange, s", planned.exchange_seconds, statistics.mean(x["seconds"] for x in later)),
        ("Snapshot, s", planned.snapshot_seconds, join["seconds"]),
        ("Requests", planned.requests_per_round, statistics.mean(x["requests"] for x in later)),
    ):
        print(f"{name}: planned {expected:.1f}, measured {found:.1f} ({expected / found - 1:+.0%})")
    print(
        f"The link alone needs {planned.upload_seconds + planned.download_seconds:.1f} s a round."
    )


def strangers(
    millions: int = 100,
    keep: int = 256,
    down: float = 5,
    up: float = 1.1,
    sealer: float = 100,
    rounds: int = 2,
) -> None:
    """`plan` against a real sealer and a real contributor with an outbox, on links of these Mbit/s.

    The 18 other outboxes are filled beforehand. The swarm runs without `keep`, and then with it.
    """
    links.start_network()
    (crowd, weights), fast = _crowd(millions, 19), (10**7, 10**7)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        server = stack.enter_context(OpenSeaweed(Path(scratch), ["out"], links.SERVER))
        os.environ.update(server.environment, PYTHONPATH=f"{SCRIPTS.parent}:{SCRIPTS}")
        url, public, outbox = "s3://swarm/run", f"{server.endpoint}/swarm/run", "s3://out/run"
        folders, both = [Path(scratch, name) for name in ("sealer", "contributor")], []
        for number, (store, folder) in enumerate(zip((url, public), folders, strict=True), 1):
            command = _command(store, folder, crowd.shapes, 0, 1, 0)
            both.append(links.behind(number, *fast, command, stdout=subprocess.PIPE))
            stack.callback(both[-1].kill)
        rules = {"quorum": 20, "clip": 1000, "private_outboxes": True, "snapshot_every": 1000}
        _order(both[:1], "create", rules, None)
        founder, address = folders[0] / "key.pem", f"{server.endpoint}/out/run"
        swarm.admit(url, ours := swarm.keygen(folders[1] / "key.pem"), key=founder, outbox=address)
        crowd.enter(url, founder, address)
        _order(both[:1], "join")
        _order(both[1:], "join", ("outbox", outbox))
        opened, numbers = open_store(url), itertools.count()

        def round(*speeds: tuple[int, int]) -> list[Facts]:
            for number, (process, kbit) in enumerate(zip(both, speeds, strict=True), 1):
                links.reshape(number, process, *kbit)
            release = crowd.post(number := next(numbers), Bucket(outbox), ours)
            # The two share cores, which real ones do not. So the sealer compresses first.
            print('["round"]', file=both[0].stdin, flush=True)
            while not opened.keys(f"rounds/{number}/payloads"):
                time.sleep(0.2)
            threading.Thread(target=release, daemon=True).start()
            found = _order(both[1:], "round") + _answers(both[:1])
            assert len({facts["checksum"] for facts in found}) == 1
            assert crowd.used(number) == 20, "Some were left out."
            return [facts | {"cpu": facts["cpu"] - facts["training_cpu"]} for facts in found]

        slow = (int(1000 * sealer),) * 2, (int(1000 * down), int(1000 * up))
        peer = PeerResources(sealer_mbps=sealer, host_cores=len(os.sched_getaffinity(0)))
        for thinned in False, True:
            round(fast, fast)  # It compiles.
            for number in range(rounds):
                if number == rounds - 1 and not thinned:
                    swarm.amend(url, key=founder, keep=keep)
                own, sealers = round(*slow)
                _show("The contributor", own, weights)
                _show("The sealer", sealers, weights)
                given = swarm.Settings(), 20, (down, up), peer, math.inf
                planned = plan.of_anchor(crowd.anchor, *given)
                seconds = planned.exchange_seconds + planned.sealer_seconds
                print(
                    f"keep {keep * thinned}: planned {seconds:.1f} s, measured "
                    f"{own['seconds']:.1f} ({seconds / own['seconds'] - 1:+.0%}); planned "
                    f"{planned.download_bytes / 1e6:.2f} MB down, measured "
                    f"{own['received'] / 1e6:.2f}",
                    flush=True,
                )
    cost = {name: 1e9 * seconds / weights for name, seconds in crowd.passes(keep).items()}
    print(
        f"A sealer's CPU-s for a billion weights: {cost['sum']:.2f} to sum each payload, "
        f"{cost['thin']:.1f} to thin, and {cost['norm']:.1f} for a norm."
    )


if __name__ == "__main__":
    commands = cost, peers, codec, hosts, link, strangers
    tyro.extras.subcommand_cli_from_dict({command.__name__: command for command in commands})
