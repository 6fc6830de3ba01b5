"""Journals of versions 1 and 2, which are read once and written anew.

Version 1 lay on a peer's first host alone, with whole arrays and with payloads in strips. In both,
the trainer put its inner state before the error buffer.
"""

import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from sparseloco_jax import hosts
from sparseloco_jax.legacy.swarm.whole import Strips
from sparseloco_jax.swarm import journal
from sparseloco_jax.swarm.anchor.anchor import Anchor
from sparseloco_jax.swarm.journal import Journal
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.log import Log
from sparseloco_jax.swarm.protocol.verdicts import Pending


def _from_first(blob: np.ndarray | None, size: int) -> np.ndarray:
    """Bytes, as words: sums of integers are exact on every backend."""
    data = np.zeros(size + -size % 4, np.uint8)
    data[:size] = 0 if blob is None else blob
    return np.asarray(multihost_utils.broadcast_one_to_all(data.view(np.uint32))).view(np.uint8)[
        :size
    ]


def _in_strips(facts: dict[str, Any]) -> bool:
    """A swarm that was not sharded wrote no hashes, even in a sent.npz that says version 2."""
    return facts.get("format") in (1, 2) and not facts.get("hashes")


def _loaded(path: Path) -> tuple[dict[str, Any], list[np.ndarray]] | None:
    """On every host."""
    with hosts.together():
        facts, blobs = journal.load(path) or ({}, [])
    first, sizes = hosts.from_first([facts, list(map(len, blobs))])
    if _in_strips(first) and jax.process_count() > 1:
        own = blobs if hosts.is_first() else [None] * len(sizes)
        return first, list(map(_from_first, own, sizes))
    return (facts, blobs) if facts else None


def _squeezed(description: str) -> str:
    """The trainer of ed5219e gave its buffers a leading axis of one replica."""
    return re.sub(r"\[(1(, |(?=\])))+", "[", description)


def _private(path: Path, facts: Any, blobs: list[np.ndarray], like: Any, swapped: bool) -> Any:
    whole, order = (
        facts["format"] == 1,
        [1, 0, *range(2, len(like))] if swapped else range(len(like)),
    )
    shapes = [jax.tree.leaves(tree) if whole else journal.own_shapes(tree) for tree in like]
    expected = journal.describe([x for n in order for x in shapes[n]])
    if list(map(_squeezed, facts["arrays"])) != list(map(_squeezed, expected)):
        raise journal.mismatch(path)
    rest = iter(blobs)
    read = {n: [next(rest).view(x.dtype).reshape(x.shape) for x in shapes[n]] for n in order}
    arrays = [x for n in range(len(like)) for x in read[n]]
    if not whole:
        return arrays
    pairs = zip(arrays, jax.tree.leaves(like), strict=True)
    return [
        x[(..., *(slice(*span) for span in spans))]
        for x, y in pairs
        for spans in journal.own_spans(y)
    ]


def _payload(
    facts: Any, parts: list[bytes], log: Log, anchor: Anchor
) -> tuple[Pending, list[bytes]]:
    """One of a decided round keeps its name, by which the peer learns whether it counted."""
    rules, undecided = log.rules(facts["round"]), facts["round"] >= log.terms.start.round
    hashes = facts.get("hashes") or list(map(records.sha256, parts))
    size = facts.get("size") or sum(map(len, parts))
    if _in_strips(facts):
        anchor.enter(rules)
        parts = anchor.dumps(anchor.collect(Strips(anchor.payloads).joined(parts)))
        own = {n: (records.sha256(parts[n]), len(parts[n])) for n in anchor.payload_duties.held}
        every = {int(n): part for held in hosts.from_all(own) for n, part in held.items()}
        if undecided:
            hashes, size = [every[n][0] for n in sorted(every)], sum(x[1] for x in every.values())
    read, own_rows = [portion.rows * undecided for portion in rules.portions], 0
    if rules.steps:
        own_rows = rules.steps[1] * rules.config["trainer"]["data"]["batch_size"]
    times = facts["training_ms"], facts["exchange_ms"]
    return Pending(
        facts["round"], facts["tokens"], tuple(hashes), size, *times, read, own_rows
    ), parts


def upgrade(kept: Journal, log: Log, anchor: Anchor, like: Any) -> None:
    """Every host calls it. `like` is what this peer saves."""
    if not log.terms.continues:
        return
    if not any({1, 2} & set(formats) for formats in hosts.from_all(kept.formats())):
        return
    # The file with no state goes first: left behind, its payload could be sent a second time.
    for path in kept.sent, kept.path:
        facts, blobs = _loaded(path) or ({"format": None, "parts": 0}, [])
        parts, blobs = [x.tobytes() for x in blobs[: facts["parts"]]], blobs[facts["parts"] :]
        # After a crash some hosts are ahead, and must still meet the others at every step.
        earlier, private = facts["format"] in (1, 2), None if path == kept.sent else blobs
        with hosts.together():
            if earlier and private is not None:
                private = _private(path, facts, blobs, like, "trainer" in log.terms.config)
        payload = _payload(facts, parts, log, anchor) if earlier else None
        with hosts.together():
            if payload:
                kept.prepare(*payload, private)
            elif facts["format"] == journal.FORMAT:
                kept.prepare(journal.pending_of(facts), parts, private)
    with hosts.together():
        kept.commit()
