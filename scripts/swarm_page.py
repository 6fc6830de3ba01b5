"""What does the page cost, for a long swarm with many peers?

python -m scripts.swarm_page [--rounds 10000] [--peers 200] [--out page.html]

The store is in memory, with signed manifests. Reports are signed when they are asked for.
"""

import collections
import time
from collections.abc import Callable
from pathlib import Path

import tyro

from scripts.benchmarking.made_up import NOT_ITS_TURN, START, Direct, Scribe
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.store import reports
from sparseloco_jax.swarm.views import page
from sparseloco_jax.swarm.views.overview import Overview


class Counted(Direct):
    """Counts requests as S3 would: a listing takes one for each 1,000 names."""

    scribe: Scribe

    def __init__(self) -> None:
        super().__init__({})
        self.requests = 0
        self.folders: dict[str, list[str]] = collections.defaultdict(list)

    def create(self, key: str, data: bytes) -> bool:
        if new := super().create(key, data):
            for end in (n for n, character in enumerate(key) if character == "/"):
                self.folders[key[:end]].append(key)
        return new

    def keys(self, prefix: str) -> list[str]:
        found = self.folders[prefix]
        if prefix == reports.VALIDATED:
            found = [f"{prefix}/{n}" for n in range(10, self.scribe.at.round + 1, 10)]
        elif prefix.startswith("reports/"):
            found = [f"{prefix}/{peer}" for peer in self.scribe.log.members.table]
        self.requests += len(found) // 1000 + 1
        return found

    def written(self, key: str) -> float:
        self.requests += 1
        return time.time()

    def get(self, key: str, limit: int) -> bytes | None:
        self.requests += 1
        if not key.startswith("reports/"):
            return super().get(key, limit)
        _, number, peer = key.split("/")
        round, log = int(number), self.scribe.log
        figures = {"time": START + 60 * round, "train_loss": 2 + round**-0.2}
        figures |= {"tokens": 2000.0 * round} | ({} if round % 10 else {"val_loss": 2.1})
        report = reports.Report(log.terms.id, round, figures)
        return records.sign(report, self.scribe.keys[log.members.name(peer)])


def main(rounds: int = 10_000, peers: int = 200, out: Path | None = None) -> None:
    names, store = [f"peer-{n}" for n in range(peers)], Counted()
    store.scribe = scribe = Scribe(names, backend=store, snapshot_every=10)

    def seal() -> None:
        queue = names[(first := 20 * scribe.at.round % peers) :] + names[:first]
        scores = {name: float(hash((n, scribe.at.round)) % 97) for n, name in enumerate(queue[:20])}
        scribe.seal(queue[:20], [(name, NOT_ITS_TURN) for name in queue[20:]], scores)

    def measure(name: str, action: Callable[[], object]) -> None:
        store.requests, start = 0, time.process_time()
        action()
        overview.data()
        print(f"{name:26} {store.requests:6,} requests {time.process_time() - start:6.2f} s of CPU")

    def open_page() -> None:
        nonlocal overview
        overview = Overview(scribe.reader(), "store")

    def fill() -> None:
        while not overview.whole:
            overview.read_more()

    overview: Overview
    for _ in range(rounds):
        seal()
    scribe.present(*names)
    measure("First look", open_page)
    measure("The rest of the history", fill)
    measure("Refresh, same round", overview.refresh)
    seal()
    scribe.present(*names)
    measure("Refresh, next round", overview.refresh)
    text = page.render(overview.data(), live=False)
    print(f"The page has {len(text):,} bytes.")
    if out:
        out.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    tyro.cli(main)
