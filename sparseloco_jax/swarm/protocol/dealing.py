"""Who reads what, so that a swarm reads all of its data before it repeats any.

A corpus is one endless line of numbered rows, epoch after epoch. Each manifest strikes out what its
contributors have read, and reserves the lowest rows that are left for the peers that it names. The
rows of a peer that it does not name are free again.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from sparseloco_jax.swarm.protocol.records import (
    Agreement,
    Deal,
    Manifest,
    Members,
    Portion,
    Reserved,
    Span,
)
from sparseloco_jax.swarm.protocol.rules import Rules

_END = 2**62
_MOST_ROUNDS = 64
"""A turn strikes out the rows of at most so many rounds, and rows are reserved for as many."""


def size(spans: Iterable[Sequence[int]]) -> int:
    return sum(stop - start for start, stop in spans)


def cut(spans: Iterable[Sequence[int]], first: int, count: int) -> list[Span]:
    """The `count` rows that follow the `first` ones."""
    found = []
    for start, stop in spans:
        if count > 0 and start + first < stop:
            found.append((start + first, min(start + first + count, stop)))
            count -= size(found[-1:])
        first = max(first - (stop - start), 0)
    return found


def _without(spans: Iterable[Span], taken: Iterable[Span]) -> list[Span]:
    left = list(spans)
    for low, high in taken:
        ends = (((start, min(stop, low)), (max(start, high), stop)) for start, stop in left)
        left = [(start, stop) for start, stop in itertools.chain(*ends) if start < stop]
    return left


def _joined(spans: Iterable[Span]) -> list[Span]:
    found: list[Span] = []
    for start, stop in spans:
        found.append((found.pop()[0] if found and found[-1][1] == start else start, stop))
    return found


def deals(rules: Rules, agreement: Agreement) -> Sequence[Deal]:
    """One for each corpus."""
    return agreement.deals or [Deal(((0, _END),), ())] * len(rules.portions)


def in_shares(portion: Portion, slots: int, read: Mapping[int, int]) -> Deal:
    """Once some slots have each read so many rows of their own stints, and go on from there."""
    free, holds = [(0, _END)], []
    for slot, count in sorted(read.items()):
        laps, rest = divmod(count, portion.stint)
        *whole, last = ((lap * slots + slot) * portion.stint for lap in range(laps + 1))
        free = _without(free, ((start, start + portion.stint) for start in (*whole, last)))
        holds.append(Reserved(slot, ((last + rest, last + portion.stint),), portion.rows, 0))
    return Deal(tuple(free), tuple(holds))


def reserved(deal: Deal, slot: int) -> Reserved | None:
    return next((held for held in deal.reserved if held.slot == slot), None)


def rows_read(deal: Deal) -> int:
    return _END - size(deal.free) - sum(size(held.rows) for held in deal.reserved)


def rows_of(deal: Deal, portion: Portion, slot: int, slots: int) -> list[Span]:
    """What a slot reads from this round on: the rows reserved for it, then stripes of free ones.

    The stripes serve a peer that has just come, or that reads more than it did. They double in
    width, so that a few are enough. Slots with no rows reserved get the lowest.
    """
    held = reserved(deal, slot)
    below = sum(other.slot < slot for other in deal.reserved)
    place = slots - len(deal.reserved) + below if held else slot - below
    rows, width = list(held.rows if held else ()), 2 * portion.rows
    for doubled in (2**n for n in range(20)):
        rows += cut(deal.free, width * (slots * (doubled - 1) + place * doubled), width * doubled)
    return rows


def just_read(
    rules: Rules, agreement: Agreement, slot: int, read: Sequence[int]
) -> list[list[Span]]:
    """Of each corpus, the last round's worth of the rows that a peer says it has read."""
    portions, found = rules.portions, []
    longer = rules.round_rows // sum(portion.rows for portion in portions)
    for deal, portion, count in zip(deals(rules, agreement), portions, read, strict=False):
        count, last = min(count, _MOST_ROUNDS * rules.round_rows), longer * portion.rows
        rows = rows_of(deal, portion, slot, rules.settings.slots)
        found.append(cut(rows, max(count - last, 0), min(count, last)))
    return found


def after(
    rules: Rules, before: Agreement, manifest: Manifest, members: Members
) -> tuple[Deal, ...]:
    """A peer that the manifest leaves out has its payload back, and so keeps its rows."""
    left_out = {e.peer: None for e in manifest.exclusions if e.peer and members.admits(e.peer)}
    counts = left_out | {c.offer.peer: c.offer.read for c in manifest.contributions}
    by_slot = {members.table[peer].slot: read for peer, read in counts.items()}
    paced, found = rules.steps and not rules.settings.own_batch_size, []

    def most(deal: Deal, slot: int) -> int:
        """A trainer's pace is known. Twice that allows for rounds that were made longer."""
        waited = held.waited if (held := reserved(deal, slot)) else 0
        return min(2 * (waited + 1) if paced else _MOST_ROUNDS, _MOST_ROUNDS) * rules.round_rows

    for n, (deal, portion) in enumerate(zip(deals(rules, before), rules.portions, strict=True)):
        read = {
            slot: None if count is None else min(sum(count[n : n + 1]), most(deal, slot))
            for slot, count in by_slot.items()
        }
        found.append(_dealt(deal, portion, read, rules.settings.slots))
    return tuple(found)


def _dealt(deal: Deal, portion: Portion, read: dict[int, int | None], slots: int) -> Deal:
    """`read` is None for a slot whose payload does not count yet."""
    returned = (span for held in deal.reserved if held.slot not in read for span in held.rows)
    free, kept = _joined(sorted([*deal.free, *returned])), []
    for slot, count in sorted(read.items()):
        held = reserved(deal, slot) or Reserved(slot, (), portion.rows, 0)
        pace, waited = held.pace, min(held.waited + 1, _MOST_ROUNDS)
        if count is not None:
            pace, waited = max(portion.rows, count // (held.waited + 1)), 0
        # A peer that overlaps is already reading the rows of the next round.
        rows, first = rows_of(deal, portion, slot, slots), count or 0
        begun = max(size(held.rows) - first, (waited + 1) * pace)
        free = _without(free, cut(rows, 0, first + begun))
        kept.append((slot, cut(rows, first, begun), pace, waited))
    for _, rows, pace, waited in kept:
        while (lack := (waited + 2) * pace - size(rows)) > 0:
            start, stop = free[0]
            rows.append((start, min(start + lack + -(start + lack) % portion.stint, stop)))
            free = _without(free, rows[-1:])
    holds = (Reserved(slot, tuple(_joined(rows)), *pace) for slot, rows, *pace in kept)
    return Deal(tuple(free), tuple(holds))
