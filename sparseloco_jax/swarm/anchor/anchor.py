"""The anchor and the outer optimizer's state, in cells on a peer's devices.

Each host has an instance, which averages, hashes and stores only the cells of its own devices.
"""

import functools
import hashlib
import itertools
import json
import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparseloco_jax.compress import thinning, tiling
from sparseloco_jax.compress.payload import is_compressed, template
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.anchor import cells, measuring, norms, outer, summing
from sparseloco_jax.swarm.anchor.arrays import CellArrays
from sparseloco_jax.swarm.anchor.cells import Group, Spread
from sparseloco_jax.swarm.anchor.outer import Outer
from sparseloco_jax.swarm.anchor.packed import MAGIC, Packed, dense
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import ONE, Invalid
from sparseloco_jax.swarm.protocol.rules import Rules, outer_setting
from sparseloco_jax.swarm.protocol.verdicts import SCORE_STEP, Measure
from sparseloco_jax.swarm.store.clock import TRANSFERS, parallel
from sparseloco_jax.swarm.store.parts import Duties, Read, Summand, Summands
from sparseloco_jax.transforms import arguments, rule
from sparseloco_jax.transforms.compressors import chunked_top_k, quantize
from sparseloco_jax.transforms.error_feedback import error_feedback
from sparseloco_jax.transforms.fragments import Fragment, Fragments
from sparseloco_jax.transforms.method import Method, errors
from sparseloco_jax.transforms.payloads import overlap, selected
from sparseloco_jax.wire import message

MethodOf: TypeAlias = Callable[[dict[str, Any]], Method]
"""From a swarm's config, as founded or as amended, to its method."""
Chain: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]
"""A chain, or a function that makes one from the swarm's config, which may be amended."""
_LAYOUT = 2
_log = logging.getLogger(__name__)


def method_of(compressor: Chain | None, outer: Chain | None, **fields: Any) -> MethodOf:
    """With SparseLoCo's chains as defaults. The inner optimizer stays with the user."""

    def made(name: str, chain: Any, config: dict[str, Any]) -> optax.GradientTransformation:
        chain = chain(config) if callable(chain) else chain
        arguments.check_transformation(name, chain, "optax.sgd(1.0)")
        return chain

    def sparse(config: dict[str, Any]) -> optax.GradientTransformation:
        chain = optax.chain(chunked_top_k(config.get("k", 128)), quantize())
        return error_feedback(chain, config.get("error_decay", 0.95))

    def descent(config: dict[str, Any]) -> optax.GradientTransformation:
        rate, rounds = config.get("outer_learning_rate", 1.0), config.get("outer_warmup_rounds")
        return optax.sgd(rule.warmup(rounds, rate) if rounds else rate)

    return lambda config: Method(
        optax.identity(),
        made("compressor", compressor or sparse, config),
        made("outer", outer or descent, config),
        stride=outer_setting(config, "stride") or None,
        keep=outer_setting(config, "keep") or None,
        **fields,
    )


def thinned_payloads(method: Method, like: Any, payloads: Any) -> list[Any]:
    """The shapes of the average of such payloads, if the method thins it."""
    if not method.keep:
        return []
    leaves = jax.tree.leaves(payloads, is_leaf=is_compressed)
    buffers = jax.tree.leaves(errors(jax.eval_shape(method.sender.init, like)))
    if len(buffers) < len(leaves):
        raise UserError("keep needs an error buffer for every leaf: add sl.error_feedback.")
    try:
        formats = map(cells.format_of, leaves)
        # An amendment is made without the chains, so it cannot know their chunks' size.
        return [template(thinning.format_of(f, min(method.keep, f.chunk_size))) for f in formats]
    except ValueError as error:
        raise UserError(str(error)) from None


def names_of(params: Any) -> list[str]:
    paths = (path for path, _ in jax.tree.leaves_with_path(params))
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]


class Unshardable(UserError):
    """These chains need whole leaves."""


class Decoded(NamedTuple):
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


class Anchor:
    """Steps and restores happen in place, so one that fails leaves the state torn."""

    model: str
    """Equal for peers that can train together."""
    payload_limits: list[int]
    """The most bytes in each part of a payload of the open round."""
    portable_scalars = True

    def __init__(
        self,
        params: Any,
        method_of: MethodOf,
        config: dict[str, Any],
        spread: Spread,
        most_cells: int,
        scratch: Path | None = None,
        salt: int = measuring.SALT,
    ) -> None:
        """`config` is the founding one. `params` gives shapes; `start` or `restore` the values.

        Snapshots wait in `scratch`. A peer's hosts must have one `salt`.
        """
        self._like = jax.tree.map(lambda p: jax.ShapeDtypeStruct(p.shape, np.float32), params)
        self._spread, self.cells, self._scratch, self._salt = spread, most_cells, scratch, salt
        self._method_of = functools.lru_cache(4)(lambda text: method_of(json.loads(text)))
        self._payloads = functools.lru_cache(512)(self._payloads_of)
        self._layouts = functools.lru_cache(512)(self._layouts_of)
        self._outers = functools.lru_cache(512)(self._outer)
        method = self._method_of(text := json.dumps(config))
        method.check(self._like)
        self.fragments = Fragments(self._like, method.fragments)
        self._shapes = functools.cache(lambda n: jax.eval_shape(self.fragments[n].take, self._like))
        likes, self.by_fragment = [self.fragments[n].like for n in range(method.fragments)], []
        for like in likes:
            sent = jax.tree.leaves(self._payloads(text, like), is_leaf=is_compressed)
            cuts = [cells.cut_of(cells.format_of(leaf), most_cells) for leaf in sent]
            copies = list(map(len, self._outers(text, like).copies))
            self.by_fragment.append(self._arrays(spread, self._shapes(like), cuts, copies))
        self._scalars = self._outers(text, 0).first_scalars
        self.snapshot_limits, self._slots = [len(self._scalar_bytes())], []
        for fragment, held in enumerate(self.by_fragment):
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
        self.trial: tuple[Decoded, float] | None = None
        self._use(text, 0)
        layouts = [self._layouts(text, like)[0].describe() for like in likes]
        facts = [_LAYOUT, names_of(params), layouts, self.snapshot_limits, method.over]
        facts.append(outer.probe(method.receiver, self._like))
        self.model = records.sha256(json.dumps(facts).encode())

    @classmethod
    def for_founding(
        cls,
        like: Any,
        methods: MethodOf,
        config: dict[str, Any],
        spread: Spread,
        sharded: bool | None,
    ) -> "Anchor":
        """Unless told, sharded if the model is large and its chains allow it."""
        count = sum(math.prod(x.shape) for x in jax.tree.leaves(like))
        try:
            if count >= cells.SHARDED_FROM if sharded is None else sharded:
                return cls(like, methods, config, spread, cells.most_cells(count))
        except Unshardable as error:
            if sharded:
                raise
            _log.warning("%s So each of a peer's devices will hold the whole anchor.", error)
        return cls(like, methods, config, spread, 1)

    def _arrays(self, *plan: Any) -> CellArrays:
        return CellArrays(*plan)

    def _payloads_of(self, config: str, fragment: int) -> Any:
        return self._method_of(config).payloads(self._like, self.fragments[fragment])

    def _outer(self, config: str, like: int) -> Outer:
        found = Outer(self._method_of(config).receiver, self._shapes(like), self.portable_scalars)
        if self.fragments.count > 1 and any(x.shape for x in found.scalars.values()):
            raise UserError("With fragments, an outer state must be scalars or shaped as weights.")
        if found.inexact and self.cells > 1:
            raise Unshardable(
                "The outer optimizer of a sharded swarm must treat each weight on its own, as SGD "
                f"and Adam do. This one needs {found.inexact}."
            )
        return found

    def _layouts_of(self, config: str, like: int) -> tuple[Packed, Packed]:
        """That of the payloads, and that of what is applied: those, or their thinned average."""
        payloads, cuts = self._payloads(config, like), self.by_fragment[like].cuts
        thinned = thinned_payloads(self._method_of(config), self._like, payloads)
        layout = Packed(payloads, cuts, thinned)
        applied = Packed(thinned, cuts, payloads) if thinned else layout
        for format, cut in zip(layout.whole, cuts, strict=True):
            if format.indices == "seeded" or format.basis != "plain":
                raise UserError(
                    "A swarm cannot use random-k or the cosine basis: its peers must reach the "
                    "same bits from payloads alone. Use TOP-k or dense payloads."
                )
            if not tiling.cuts_on_tiles(format.shape, *cut, format.chunk_size):
                raise UserError("A sharded swarm's chunk size cannot be amended to wider tiles.")
        if max(layout.limits + applied.limits) > records.LARGEST_PART:
            raise UserError("A cell of these payloads is too large for one object. Compress them.")
        return layout, applied

    @property
    def payloads(self) -> list[Any]:
        """The shapes of the open round's."""
        return self._open.payloads

    def limits_of(self, fragment: int, *, thinned: bool = False) -> list[int]:
        """The sizes of the parts of a packed payload, or of a thinned average."""
        return self._layouts(self._config, self.fragments[fragment].like)[thinned].limits

    def thinned_limits(self, rules: Rules) -> dict[int, int]:
        """The sizes of this host's parts of that round's average."""
        layout = self._layouts(json.dumps(rules.config), self.fragments[rules.fragment].like)[1]
        return {n: layout.limits[n] for n in self._duties(layout.parts).held}

    def _duties(self, groups: Sequence[Group]) -> Duties:
        """Every host holds part 0."""
        held = [n for n, group in enumerate(groups) if self._spread.holders(*group[:2])]
        return Duties(held, [n for n in held if self._spread.sends(*groups[n][:2])])

    def _use(self, config: str, number: int) -> None:
        self._config, self._number, like = config, number, self.fragments[number].like
        self._open, self._applied = self._layouts(config, like)
        self._stepper, self.method = self._outers(config, like), self._method_of(config)
        self.payload_limits, self.payload_duties = self._open.limits, self._duties(self._open.parts)

    def enter(self, rules: Rules) -> None:
        """Is told of the round that payloads, and all that concerns them, are for."""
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
            for number, held in enumerate(self.by_fragment):
                stepper = self._outers(self._config, self.fragments[number].like)
                held.start(jax.tree.leaves(self._take(number, params)), stepper.first_terms)
                if stepper.inexact:
                    self._assign(number, *stepper.start_on_host(held.on_host()))

    def _take(self, number: int, tree: Any) -> Any:
        like = self.fragments[number].like
        return _taken(self.fragments, like, number, tree) if self.by_fragment[1:] else tree

    def assign(self, params: Any, state: Any) -> None:
        """Takes on these weights and this state of the outer optimizer, both in NumPy."""
        for number in range(self.fragments.count):
            stepper = self._outers(self._config, self.fragments[number].like)
            self._assign(number, *stepper.split(*self._take(number, (params, state))))

    def _assign(self, number: int, arrays: list[list[np.ndarray]], scalars: list[Any]) -> None:
        self.by_fragment[number].assign(arrays)
        self._scalars, self._hashes = scalars, {}

    def _scalar_bytes(self) -> bytes:
        return b"".join([b"SLS\x01", *(x.tobytes() for x in self._scalars)])

    def _held(self) -> list[_Slot]:
        return [slot for slot in self._slots if self._spread.holders(*slot.group[:2])]

    def hashes(self) -> Sequence[str]:
        """Of each part of a snapshot; empty if another host has it. Their root names the state."""

        def hash_group(slot: _Slot) -> None:
            digests = [hashlib.sha256() for _ in slot.parts]
            for part, run in self.by_fragment[slot.fragment].runs(slot.number):
                digests[part].update(run.data)
            self._hashes.update(zip(slot.parts, (d.hexdigest() for d in digests), strict=True))

        parallel(hash_group, [s for s in self._held() if s.parts[0] not in self._hashes])
        self._hashes[0] = records.sha256(self._scalar_bytes())
        return [self._hashes.get(n, "") for n in range(len(self.snapshot_limits))]

    def freeze(self) -> Read:
        """A snapshot's parts. They wait on disk, as the devices have no room for a copy."""
        limits, starts = self.snapshot_limits, {0: 0}
        try:
            file = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115
            file.write(self._scalar_bytes())
            for slot in (s for s in self._slots if self._spread.sends(*s.group[:2])):
                for part, run in self.by_fragment[slot.fragment].runs(slot.number):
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
                yield from parallel(checked, numbers[start : start + TRANSFERS])

        data, ends = checked(0), itertools.accumulate((x.nbytes for x in self._scalars), initial=4)
        pairs = zip(self._scalars, ends, strict=False)
        self._scalars = [np.frombuffer(data, x.dtype, x.size, n).reshape(x.shape) for x, n in pairs]
        self._hashes = {}
        for held in self.by_fragment:
            held.clear()
        parts = downloads([part for slot in self._held() for part in slot.parts])
        for slot in self._held():
            self.by_fragment[slot.fragment].fill(slot.number, parts)

    def collect(self, payloads: Any) -> list[Any]:
        """Moves each cell of the open round's payloads to its devices. All hosts call it."""
        leaves = jax.tree.leaves(payloads, is_leaf=is_compressed)
        if message.describe(leaves) != message.describe(self._open.payloads):
            raise ValueError("These payloads do not come from the swarm's model and compressor.")
        with jax.set_mesh(None):
            return self._open.collect(leaves, self._spread)

    def dumps(self, collected: list[Any]) -> list[bytes]:
        """The parts that this host holds. The others are empty."""
        layout, spread = self._open, self._spread
        words = functools.cache(lambda n, device: layout.pack(n, collected[n], spread, device))

        def dump(part: int) -> bytes:
            count, number, leaves = layout.parts[part]
            if not (leaves and (holders := spread.holders(count, number))):
                return b""
            own = [words(leaf, holders[0])[spread.place(count, number)] for leaf in leaves]
            return layout.dumps(part, own, coded=self._coded)

        return list(map(dump, range(len(layout.parts))))

    def plain(self, part: int, data: bytes) -> bytes:
        """A part of a payload, in the form that `measure` and `apply` read fastest."""
        return self._open.plain(part, data)

    def measure(self, part: int, data: bytes) -> Measure:
        """Validates a part of a payload in full, or raises `Invalid`."""
        return self._open.measure(part, data, self._salt)

    def measure_thinned(self, part: int, data: bytes) -> Measure:
        return self._applied.measure(part, data, self._salt)

    def _addends(
        self, layout: Packed, part: int, summands: Summands, exponents: Sequence[int]
    ) -> Iterator[tuple[int, summing.Addends]]:
        """For the leaf of each of a part's cells."""
        group = layout.parts[part]
        weights, clips = [s.weight for s in summands] or [0], [s.clip for s in summands] or [0]
        data = [s.read(part) for s in summands] or [MAGIC.ljust(layout.limits[part], b"\0")]
        sent = [layout.words(part, one) for one in data]
        for n, leaf in enumerate(group.leaves):
            exponent = exponents[layout.firsts[part] + n]
            yield (
                leaf,
                summing.Addends.of([x[n] for x in sent], weights, clips, exponent, self._cap),
            )

    def _on_device(self, part: int) -> Any:
        return jax.default_device(self._spread.holders(*self._open.parts[part][:2])[0])

    def thin(self, summands: Summands, exponents: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        """This host's parts of the payloads' thinned average, with their numbers."""
        sent, thinned = self._open.formats, self._applied.formats
        yield 0, b""
        for part in self.payload_duties.held[1:]:
            with self._on_device(part):
                words = [
                    summing.thin_cell(sent[leaf], self.method.over, thinned[leaf], addends)
                    for leaf, addends in self._addends(self._open, part, summands, exponents)
                ]
            yield part, self._applied.dumps(part, jax.device_get(words), coded=False)

    def squares(self, summands: Summands, exponents: Sequence[int]) -> dict[int, int]:
        """Of each of this host's parts of the average that `apply` would take."""
        layout, found = self._applied, {}
        for part in self.payload_duties.held[1:]:
            with self._on_device(part):
                found[part] = sum(
                    norms.total(
                        norms.squares(summing.average_cell(layout.formats[n], self.method.over, x))
                    )
                    for n, x in self._addends(layout, part, summands, exponents)
                )
        return found

    def apply(
        self, summands: Summands, exponents: Sequence[int], rate: float | None = None
    ) -> None:
        """Takes the outer step on `rate` times the average. With `keep`, that is the summand."""
        layout, held, stepper = self._applied, self.by_fragment[self._number], self._stepper
        terms, scalars = ([], []) if stepper.inexact else stepper.step(self._scalars, rate)
        over, moved, chosen, means = self.method.over, 0, 0, {}
        for slot in (s for s in self._slots if s.fragment == self._number):
            self._hashes.pop(slot.parts[0], None)
        # A round in which nothing counts still steps, as momentum goes on.
        for part in self.payload_duties.held[1:]:
            group, counts = layout.parts[part], list[Any]()
            for leaf, addends in self._addends(layout, part, summands, exponents):
                format, mean = layout.formats[leaf], None
                if stepper.inexact or rate is not None:  # The program is that of `squares`.
                    with self._on_device(part):
                        mean = summing.average_cell(format, over, addends)
                if stepper.inexact:
                    means[leaf] = outer.cleaned(
                        np.asarray(mean) * np.float32(1 if rate is None else rate)
                    )
                    counts.append(np.count_nonzero(means[leaf]))
                else:
                    given = addends if mean is None else mean
                    counts.append(held.step(leaf, group, format, over, terms[leaf], given))
                    if mean is not None:  # Or a part's dense averages would pile up.
                        counts[-1].block_until_ready()
            moved += sum(map(int, counts))  # Also waits, so that few words are held at a time.
            chosen += selected([template(layout.formats[leaf]) for leaf in group.leaves])
        if stepper.inexact:
            arrays, scalars = stepper.step_on_host(means, held.on_host(), self._scalars)
            held.assign(arrays)
        self.overlap = overlap(moved, chosen, len(summands))
        if self._number == self.fragments.count - 1:  # Counts advance once in a cycle.
            self._scalars = scalars

    def decoded(
        self,
        read: Read,
        config: dict[str, Any],
        fragment: int,
        kept: tuple[Read, float] | None = None,
    ) -> Decoded:
        """A payload of a round with that config and fragment.

        `kept` is that round's thinned average, and a factor for the entries that it has too.
        """
        layout, thinned = self._layouts(json.dumps(config), self.fragments[fragment].like)
        held, parts = self.by_fragment[fragment], self._duties(layout.parts).held[1:]
        words = {n: layout.words(n, read(n)) for n in parts}
        average = {n: thinned.words(n, kept[0](n)) for n in parts} if kept else {}

        def leaf(number: int) -> jax.Array:
            shards = held.zeros(number)
            for part in parts:
                if number in (group := layout.parts[part]).leaves:
                    device, n = self._spread.holders(*group[:2])[0], group.leaves.index(number)
                    cell = dense(layout.formats[number], jax.device_put(words[part][n], device))
                    if kept:
                        mean = dense(
                            thinned.formats[number], jax.device_put(average[part][n], device)
                        )
                        cell = _left(cell, mean, np.float32(kept[1]))
                    held.write(shards, number, group, cell)
            return held.joined(number, shards)

        return Decoded(fragment, leaf)

    def try_out(self, summand: Summand | None) -> None:
        """Says which payload the next held-out loss is to include."""
        self.trial = summand and (
            self.decoded(summand.read, json.loads(self._config), self._number),
            SCORE_STEP * summand.clip / ONE,
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _taken(fragments: Fragments, like: int, number: int, params: Any) -> Any:
    return Fragment(fragments, like, number).take(params)


@jax.jit
def _left(sent: jax.Array, average: jax.Array, share: jax.Array) -> jax.Array:
    return jnp.where(average == 0, sent, share * sent)
