"""A benchmark's other contributors, whose payloads are made beforehand; and the collective."""

import time
from collections.abc import Callable, Iterator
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
from sparseloco_jax.swarm.protocol import evidence, outboxes, records, tickets, weighing
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.verdicts import Measure
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.store.parts import Summand

METHOD = method_of(None, None)(CONFIG)


class Crowd:
    """Each payload is a real one with its chunks in another order, so that none is a copy."""

    def __init__(self, shapes: Shapes, size: int) -> None:
        self.shapes, self.keys = shapes, [Key() for _ in range(size)]
        self.anchor = Anchor.for_founding(
            model(shapes), method_of(None, METHOD.receiver), CONFIG, Spread([None], 0), None
        )
        delta, sender = trained([jnp.zeros(x.shape) for x in model(shapes[:2])], 998), METHOD.sender
        self._real = jax.device_get(jax.jit(sender.update)(delta, sender.init(delta), delta)[0])

    def payloads(self, number: int, round: int) -> list[Any]:
        shift = 1 + number + len(self.keys) * round
        return [
            jax.tree.map(lambda x, n=n: np.roll(x, shift + 61 * n, 0), self._real[n % 2])
            for n in range(len(self.shapes))
        ]

    def enter(self, url: str, founder: Path, outbox: str | None = None) -> None:
        admit_all(url, dict.fromkeys(key.public for key in self.keys), founder, False, outbox)
        self._store = open_store(url)

    def _offers(self, round: int) -> Iterator[tuple[Key, records.Presence, records.Header, Any]]:
        """As soon as a peer has said where the round starts."""
        log, store = self._store.log, self._store
        while not (present := store.keys(f"{records.round_folder(round)}/present")):
            time.sleep(0.05)
        at = records.open_signed(store.get(present[0], records.LARGEST), records.Presence)[0]
        store.run(log.refresh())
        self.anchor.enter(log.rules(round))
        for number, key in enumerate(self.keys):
            parts = self.anchor.dumps(self.anchor.collect(self.payloads(number, round)))
            hashes, head = tuple(map(records.sha256, parts)), (at.run, round, at.parent)
            facts = key.public, records.root(hashes), 1, sum(map(len, parts)), 0, 0
            offer = records.Offer(*head, log.members.version, *facts, length=1.0)
            yield key, at, records.Header(*offer.signed(key), hashes), parts

    def contribute(self, round: int) -> None:
        for key, _, header, parts in self._offers(round):
            self._store.run(tickets.take(header.offer))
            for hash, part in zip(header.parts[1:], parts[1:], strict=True):
                self._store.create(records.part_key(round, key.public, hash), part)
            self._store.create(header.offer.key, header.data + b"\n")

    def post(self, round: int, bucket: Bucket, beside: str) -> Callable[[], None]:
        """Into outboxes. Gives a function that marks them as sent once peer `beside` has marked its
        own, as if all had been uploading on such a link."""
        offers = {}
        for key, at, header, parts in self._offers(round):
            folder = outboxes.folder(at.run, key.public)
            objects = {outboxes.part(n): part for n, part in enumerate(parts) if n}
            objects |= {outboxes.PRESENT: records.sign(at, key), outboxes.OFFER: header.data}
            for name, data in objects.items():
                bucket.replace(f"{folder}/{name}", data)
            offers[f"{folder}/{outboxes.OFFER}"] = header.data + outboxes.SENT

        def release() -> None:
            name, data = f"{outboxes.folder(at.run, beside)}/{outboxes.OFFER}", b""
            while not (data.endswith(outboxes.SENT) and b'"round":%d,' % round in data):
                time.sleep(0.2)
                data = bucket.get(name, records.LARGEST) or b""
            for name, data in offers.items():
                bucket.replace(name, data)

        return release

    def passes(self, keep: int) -> dict[str, float]:
        """The CPU time of a sealer's passes over all these payloads."""
        anchor, rules = self.anchor, self._store.log.rules(0)
        anchor.enter(rules)
        sent = [anchor.dumps(anchor.collect(self.payloads(n, 0))) for n in range(len(self.keys))]
        measures = [Measure.joined(list(map(anchor.measure, range(len(x)), x))) for x in sent]
        *_, exponents = weighing.weigh(rules, [1] * len(sent), measures)
        summands = [Summand(x.__getitem__, records.ONE, records.ONE) for x in sent]

        def timed(count: int, keep: int) -> float:
            anchor.enter(rules._replace(config=rules.config | {"outer_keep": keep}))
            work: Any = anchor.thin if keep else anchor.squares
            run = {"": lambda: list(work(summands[:count], exponents))}
            return medians(run, 2, clock=time.process_time)[""]

        few, many = 2, len(sent)
        norm, thin = timed(few, 0), timed(few, keep)
        each = (timed(many, keep) - thin) / (many - few)
        return {"sum": each, "thin": thin - few * each, "norm": norm - few * each}

    def used(self, round: int) -> int:
        [manifest] = self._store.run(evidence.attempts(self._store.log, round)).manifests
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
