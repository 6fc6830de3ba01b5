"""A benchmark's other contributors, whose payloads are made beforehand; and the collective."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarking.swarm_peer import CONFIG, Shapes, model, trained
from benchmarking.timing import medians
from sparseloco_jax.compress import aggregate, choice
from sparseloco_jax.swarm.anchor.anchor import Anchor, method_of
from sparseloco_jax.swarm.anchor.cells import Spread
from sparseloco_jax.swarm.founder import admit_all
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.protocol import records, tickets
from sparseloco_jax.swarm.protocol.keys import Key

METHOD = method_of(None, None)(CONFIG)


class Crowd:
    """Each payload is a real one with its chunks in another order, so that none is a copy."""

    def __init__(self, shapes: Shapes, size: int) -> None:
        self.shapes, self.keys = shapes, [Key() for _ in range(size)]
        self.anchor = Anchor.for_founding(
            model(shapes), lambda _: METHOD, CONFIG, Spread([None], 0), None
        )
        delta, sender = trained([jnp.zeros(x.shape) for x in model(shapes[:2])], 998), METHOD.sender
        self._real = jax.device_get(jax.jit(sender.update)(delta, sender.init(delta), delta)[0])

    def payloads(self, number: int, round: int) -> list[Any]:
        shift = 1 + number + len(self.keys) * round
        return [
            jax.tree.map(lambda x, n=n: np.roll(x, shift + 61 * n, 0), self._real[n % 2])
            for n in range(len(self.shapes))
        ]

    def enter(self, url: str, founder: Path) -> None:
        admit_all(url, dict.fromkeys(key.public for key in self.keys), founder, seals=False)
        self._store = open_store(url)

    def contribute(self, round: int) -> None:
        """As soon as the peer has said where the round starts."""
        log, store = self._store.log, self._store
        while not (present := store.keys(f"{records.round_folder(round)}/present")):
            time.sleep(0.05)
        at = records.open_signed(store.get(present[0], records.LARGEST), records.Presence)[0]
        self.anchor.enter(log.rules(round))
        for number, key in enumerate(self.keys):
            parts = self.anchor.dumps(self.anchor.collect(self.payloads(number, round)))
            hashes, head = tuple(map(records.sha256, parts)), (at.run, round, at.parent)
            facts = key.public, records.root(hashes), 1, sum(map(len, parts)), 0, 0
            offer = records.Offer(*head, log.members.version, *facts)
            header = records.Header(*offer.signed(key), hashes)
            store.run(tickets.take(offer))
            for hash, part in zip(header.parts[1:], parts[1:], strict=True):
                store.create(records.part_key(round, key.public, hash), part)
            store.create(offer.key, header.data + b"\n")

    def used(self, round: int) -> int:
        data = self._store.get(records.manifest_key(round, 0), records.LARGEST)
        manifest = records.open_signed(data, records.Manifest)[0]
        return sum(contribution.weight > 0 for contribution in manifest.contributions)

    def collective(self) -> Callable[[], float]:
        """Times, in CPU time, a replica that encodes its own payload and averages it with these."""
        words = (map(aggregate.to_words, self.payloads(n, 0)) for n in range(len(self.keys)))
        others = [jnp.stack(rows) for rows in zip(*words, strict=True)]

        def average(payload: Any, rows: jax.Array) -> jax.Array:
            rows = jnp.concatenate([aggregate.to_words(payload)[None], rows])
            path = choice.choose(payload.format), payload.format
            return aggregate.average_with(*path, "senders", rows, len(rows), None)

        def sync(anchor: Any, state: Any, weights: Any, others: Any) -> Any:
            payloads, state = METHOD.propose(anchor, weights, state, jnp.array(True))
            mean = list(map(average, payloads, others))
            return METHOD.commit(anchor, mean, METHOD.receiver.init(anchor))[0], state

        anchor, weights = ([jnp.zeros(x.shape) for x in model(self.shapes)] for _ in range(2))
        held, weights = [anchor, METHOD.sender.init(anchor)], trained(weights, 0)
        synced = jax.jit(sync, donate_argnums=(0, 1))

        def seconds() -> float:
            start = time.process_time()
            held[:] = jax.block_until_ready(synced(*held, weights, others))
            return time.process_time() - start

        seconds()  # It compiles.
        return seconds

    def codec_seconds(self) -> dict[str, tuple[float, int]]:
        """CPU time to write, read and check one payload in each form, and its bytes."""
        layout, found = self.anchor._open, {}
        parts = self.anchor.dumps(self.anchor.collect(self.payloads(0, 0)))
        for name, coded in ("packed", False), ("entropy-coded", True):

            def run(coded: bool = coded) -> int:
                size = 0
                for n, part in list(enumerate(parts))[1:]:
                    size += len(data := layout.dumps(n, layout.words(n, part), coded=coded))
                    layout.measure(n, data, 0)
                return size

            found[name] = medians({name: run}, 3, clock=time.process_time)[name], run()
        return found
