"""The anchor and the outer optimizer's state, in cells on a peer's devices.

Each host has an instance, which averages, hashes and stores only the cells of its own devices.
"""

import functools
import hashlib
import itertools
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from sparseloco_jax.compress import tiling
from sparseloco_jax.compress.payload import is_compressed, template
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import Invalid
from sparseloco_jax.swarm.protocol.rules import Rules
from sparseloco_jax.swarm.protocol.shared_state import ONE, SCORE_STEP, Duties, Measure, Read, Share
from sparseloco_jax.swarm.state import aggregate, cells, packed, strips, survey
from sparseloco_jax.swarm.state.anchor import MethodOf, names_of, probe
from sparseloco_jax.swarm.state.cells import Group
from sparseloco_jax.swarm.state.exact import Inexact
from sparseloco_jax.swarm.state.outer import Outer
from sparseloco_jax.swarm.state.packed import Packed
from sparseloco_jax.swarm.state.piece import Piece
from sparseloco_jax.swarm.state.spread import Spread
from sparseloco_jax.swarm.state.summing import Summands
from sparseloco_jax.swarm.store.clock import TRANSFERS, Clock
from sparseloco_jax.transforms.fragments import Fragment, Fragments
from sparseloco_jax.transforms.payloads import overlap, selected
from sparseloco_jax.wire import message

FORMAT = 2
_parallel = Clock().parallel
_cutter = functools.cache(
    lambda sharding: jax.jit(packed.by_cell, static_argnums=(0, 1), out_shardings=sharding)
)


class Unsuited(UserError):
    """These chains cannot run in a sharded swarm."""


class Sparse(NamedTuple):
    """A payload that stays packed until one of its leaves is asked for."""

    fragment: int
    leaf: Callable[[int], jax.Array]
    """Dense, and cut as the anchor is."""


class _Slot(NamedTuple):
    """Where a group's parts lie in a snapshot."""

    fragment: int
    number: int
    group: Group
    parts: range


class ShardedAnchor:
    """Implements `SharedState`. Steps and restores happen in place."""

    in_place = True

    def __init__(
        self,
        params: Any,
        method_of: MethodOf,
        config: dict[str, Any],
        spread: Spread,
        scratch: Path | None = None,
        salt: int = aggregate.SALT,
        piece: Callable[..., Piece] = Piece,
    ) -> None:
        """As for `Anchor`. Snapshots wait in `scratch`. A peer's hosts must have one `salt`."""
        self._like = jax.tree.map(lambda p: jax.ShapeDtypeStruct(p.shape, np.float32), params)
        self._spread, self._scratch, self._salt = spread, scratch, salt
        self._method_of = functools.lru_cache(4)(lambda text: method_of(json.loads(text)))
        self._layouts = functools.lru_cache(512)(self._layout)
        self._outers = functools.lru_cache(512)(self._outer)
        method = self._method_of(text := json.dumps(config))
        method.check(self._like)
        self.fragments = Fragments(self._like, method.fragments)
        most = cells.most_cells(sum(math.prod(x.shape) for x in jax.tree.leaves(params)))

        @functools.cache
        def plan(like: int) -> tuple[Any, list[cells.Cut], list[int]]:
            sent = jax.tree.leaves(self._payloads(text, like), is_leaf=is_compressed)
            cuts = [cells.cut_of(cells.format_of(leaf), most) for leaf in sent]
            return self._shapes(like), cuts, list(map(len, self._outers(text, like).copies))

        likes = [self.fragments[n].like for n in range(method.fragments)]
        self.pieces = [piece(spread, *plan(like)) for like in likes]
        self._scalars = self._outers(text, 0).start()[1]
        self.snapshot_limits = [len(self._scalar_bytes())]
        self._slots = []
        for fragment, held in enumerate(self.pieces):
            for number, (group, sizes) in enumerate(zip(held.groups, held.limits, strict=True)):
                parts = range(len(self.snapshot_limits), len(self.snapshot_limits) + len(sizes))
                self._slots.append(_Slot(fragment, number, group, parts))
                self.snapshot_limits += sizes
        groups = [Group(1, 0, ()), *(slot.group for slot in self._slots for _ in slot.parts)]
        self.snapshot_duties = self._duties(groups)
        self._hashes: dict[int, str] = {}
        self._cap, self._coded = 1, False
        self.overlap: float | None = None
        """Among the payloads that were last applied, in this host's cells."""
        self.trial: tuple[Sparse, float] | None = None
        self._use(text, 0)
        layouts = [self._layouts(text, like).describe() for like in likes]
        facts = [FORMAT, names_of(params), layouts, self.snapshot_limits, method.over]
        self.model = records.sha256(json.dumps([*facts, probe(method, self._like)]).encode())

    def _shapes(self, fragment: int) -> Any:
        return jax.eval_shape(self.fragments[fragment].take, self._like)

    def _payloads(self, config: str, fragment: int) -> Any:
        return self._method_of(config).payloads(self._like, self.fragments[fragment])

    def _outer(self, config: str, like: int) -> Outer:
        try:
            return Outer(self._method_of(config).receiver, self._shapes(like))
        except Inexact as error:
            raise Unsuited(
                f"The outer optimizer of a sharded swarm can only add and scale, as SGD with "
                f"momentum does. This one needs {error}."
            ) from None

    def _layout(self, config: str, like: int) -> Packed:
        cuts = self.pieces[like].cuts
        layout = Packed(self._payloads(config, like), cuts)
        for format, cut in zip(layout.whole, cuts, strict=True):
            strips.check(format)
            if not tiling.cuts_on_tiles(format.shape, *cut, format.chunk_size):
                raise Unsuited("A sharded swarm's chunk size cannot be amended to wider tiles.")
            if any(region.keep > survey.MOST_KEPT for region in format.regions):
                raise Unsuited(f"A sharded swarm keeps at most {survey.MOST_KEPT} of a chunk.")
        if max(layout.limits) > records.LARGEST_PART:
            raise Unsuited("A cell of these payloads is too large for one object. Compress them.")
        return layout

    def limits_of(self, fragment: int) -> list[int]:
        """The sizes of the parts of a packed payload."""
        return self._layouts(self._config, self.fragments[fragment].like).limits

    def _duties(self, groups: Sequence[Group]) -> Duties:
        """Every host holds part 0."""
        held = [n for n, group in enumerate(groups) if self._spread.holders(*group[:2])]
        return Duties(held, [n for n in held if self._spread.sends(*groups[n][:2])])

    def _use(self, config: str, number: int) -> None:
        self._config, self._number, like = config, number, self.fragments[number].like
        self._open, self._stepper = self._layouts(config, like), self._outers(config, like)
        self.payload_limits, self.payload_duties = self._open.limits, self._duties(self._open.parts)

    def enter(self, rules: Rules) -> None:
        before = self._outers(self._config, 0)
        self._use(json.dumps(rules.config), rules.fragment)
        after = self._outers(self._config, 0)
        if (before.copies, before.scalars) != (after.copies, after.scalars):
            raise UserError("Under the amended config, the outer optimizer has another state.")
        self._cap, self._coded = rules.settings.cap, not rules.settings.packed

    def start(self, params: Any) -> None:
        """All hosts call it together."""
        params = jax.tree.map(self._spread.admitted, params)
        with jax.set_mesh(None):
            for number, piece in enumerate(self.pieces):
                like = self.fragments[number].like
                part = _taken(self.fragments, like, number, params) if self.pieces[1:] else params
                piece.start(jax.tree.leaves(part), self._outers(self._config, like).start()[0])

    def _scalar_bytes(self) -> bytes:
        return b"".join([b"SLS\x01", *(x.tobytes() for x in self._scalars)])

    def hashes(self) -> Sequence[str]:
        def hash_group(slot: _Slot) -> None:
            digests = [hashlib.sha256() for _ in slot.parts]
            for part, run in self.pieces[slot.fragment].runs(slot.number):
                digests[part].update(run.data)
            self._hashes.update(zip(slot.parts, (d.hexdigest() for d in digests), strict=True))

        _parallel(hash_group, [s for s in self._held() if s.parts[0] not in self._hashes])
        self._hashes[0] = records.sha256(self._scalar_bytes())
        return [self._hashes.get(n, "") for n in range(len(self.snapshot_limits))]

    def _held(self) -> list[_Slot]:
        return [slot for slot in self._slots if self._spread.holders(*slot.group[:2])]

    def freeze(self) -> Read:
        """On disk, as the devices have no room for a second anchor."""
        limits, starts = self.snapshot_limits, {0: 0}
        try:
            file = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115
            file.write(self._scalar_bytes())
            for slot in (s for s in self._slots if self._spread.sends(*s.group[:2])):
                for part, run in self.pieces[slot.fragment].runs(slot.number):
                    starts.setdefault(slot.parts[part], file.tell())
                    file.write(run.data)
            file.flush()
        except OSError as error:
            folder = self._scratch or tempfile.gettempdir()
            raise UserError(f"Cannot write a snapshot to {folder}: {error.strerror}.") from None
        return lambda part: os.pread(file.fileno(), limits[part], starts[part])

    def restore(self, read: Read) -> None:
        def checked(part: int) -> bytes:
            if len(data := read(part)) != self.snapshot_limits[part]:
                raise Invalid
            return data

        def downloads(numbers: list[int]) -> Iterator[bytes]:
            for start in range(0, len(numbers), TRANSFERS):
                yield from _parallel(checked, numbers[start : start + TRANSFERS])

        data, ends = checked(0), itertools.accumulate((x.nbytes for x in self._scalars), initial=4)
        pairs = zip(self._scalars, ends, strict=False)
        self._scalars = [np.frombuffer(data, x.dtype, 1, at).reshape(()) for x, at in pairs]
        self._hashes = {}
        for piece in self.pieces:
            piece.clear()
        parts = downloads([part for slot in self._held() for part in slot.parts])
        for slot in self._held():
            self.pieces[slot.fragment].fill(slot.number, parts)

    def collect(self, payloads: Any) -> list[Any]:
        """Moves each cell of the open round's payloads to its devices. All hosts call it."""
        leaves, layout = jax.tree.leaves(payloads, is_leaf=is_compressed), self._open
        if message.describe(leaves) != message.describe(layout.payloads):
            raise ValueError("These payloads do not come from the swarm's model and compressor.")
        collected, spread = [], self._spread
        for leaf, format, cut in zip(
            leaves, layout.whole, self.pieces[self._number].cuts, strict=True
        ):
            arrays = (leaf.regions, leaf.table) if is_compressed(leaf) else leaf
            with jax.set_mesh(None):
                cutter = _cutter(spread.sharding(cut._replace(axis=0)))
                filled = math.prod(format.shape) > 0
                dealt = cutter(format, cut, jax.tree.map(spread.admitted, arrays)) if filled else ()
            collected.append(dealt)
        return collected

    def dumps(self, collected: list[Any]) -> list[bytes]:
        """The parts that this host holds. The others are empty."""
        layout, spread = self._open, self._spread

        @functools.cache
        def words(leaf: int, device: Any) -> np.ndarray:
            shard = jax.tree.map(lambda x: spread.shards(x)[device], collected[leaf])
            return np.asarray(packed.pack(layout.formats[leaf], shard))

        def dump(part: int) -> bytes:
            count, number, leaves = layout.parts[part]
            if not (leaves and (holders := spread.holders(count, number))):
                return b""
            own = [words(leaf, holders[0])[spread.place(count, number)] for leaf in leaves]
            return layout.dumps(part, own, coded=self._coded)

        return list(map(dump, range(len(layout.parts))))

    def plain(self, part: int, data: bytes) -> bytes:
        return self._open.plain(part, data)

    def measure(self, part: int, data: bytes) -> Measure:
        return self._open.measure(part, data, self._salt)

    def apply(self, shares: Sequence[Share], exponents: Sequence[int]) -> None:
        layout, piece = self._open, self.pieces[self._number]
        terms, scalars = self._stepper.step(self._scalars)
        over, moved, chosen = self._method_of(self._config).over, 0, 0
        for slot in (s for s in self._slots if s.fragment == self._number):
            self._hashes.pop(slot.parts[0], None)
        # A round in which nothing counts still steps, as momentum goes on.
        weights, clips = [s.weight for s in shares] or [0], [s.clip for s in shares] or [0]
        for part in self.payload_duties.held[1:]:
            group, nothing = layout.parts[part], packed.MAGIC.ljust(layout.limits[part], b"\0")
            sent = [layout.words(part, x) for x in [s.read(part) for s in shares] or [nothing]]
            counts = []
            for n, leaf in enumerate(group.leaves):
                exponent = exponents[layout.firsts[part] + n]
                summands = Summands.of([x[n] for x in sent], weights, clips, exponent, self._cap)
                format = layout.formats[leaf]
                counts.append(piece.step(leaf, group, format, over, terms[leaf], summands))
            moved += sum(map(int, counts))  # Also waits, so that few words are held at a time.
            chosen += selected([template(layout.formats[leaf]) for leaf in group.leaves])
        self.overlap = overlap(moved, chosen, len(shares))
        if self._number == len(self.pieces) - 1:  # Counts advance once in a cycle.
            self._scalars = scalars

    def sparse(self, read: Read, config: dict[str, Any], fragment: int) -> Sparse:
        """A payload of a round with that config and fragment."""
        layout = self._layouts(json.dumps(config), self.fragments[fragment].like)
        piece = self.pieces[fragment]
        words = {n: layout.words(n, read(n)) for n in self._duties(layout.parts).held[1:]}

        def leaf(number: int) -> jax.Array:
            shards = piece.zeros(number)
            for part, own in words.items():
                if number in (group := layout.parts[part]).leaves:
                    device = self._spread.holders(*group[:2])[0]
                    cell = jax.device_put(own[group.leaves.index(number)], device)
                    piece.write(shards, number, group, packed.dense(layout.formats[number], cell))
            return piece.joined(number, shards)

        return Sparse(fragment, leaf)

    def try_out(self, share: Share | None) -> None:
        config = json.loads(self._config)
        self.trial = share and (
            self.sparse(share.read, config, self._number),
            SCORE_STEP * share.clip / ONE,
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _taken(fragments: Fragments, like: int, number: int, params: Any) -> Any:
    return Fragment(fragments, like, number).take(params)
