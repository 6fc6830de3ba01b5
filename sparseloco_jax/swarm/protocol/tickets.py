"""The order in which payloads existed, which tells an original from its copy.

Before a peer uploads anything, it leaves a ticket that names its payload's hash, and sees that
ticket written into one of the round's numbered lists. A list is written once, so a payload that is
made after that can only be in a later one. Nothing is signed: a hash cannot be named in advance.
"""

import itertools
import re

from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.actions import Create, Each, Get, Keys, Sleep, Steps
from sparseloco_jax.swarm.protocol.records import Offer

Ticket = tuple[str, str]
"""A peer and its payload's content."""
TRIES = 64
"""Two are enough among honest peers. One that junk keeps out of so many lists sends all the same,
and may then be the original of any payload in a later list."""
_MOST = 8192
_LARGEST = 33 * _MOST


def _folder(round: int) -> str:
    return f"{records.round_folder(round)}/tickets"


def _listed(round: int) -> Steps[tuple[list[Ticket], list[int]]]:
    """The tickets, and the numbers of the lists."""
    keys = yield Keys(_folder(round))
    names = [key.rpartition("/")[2] for key in keys]
    tickets = [(n[:64], n[65:]) for n in names if re.fullmatch("[0-9a-f]{64}-[0-9a-f]{64}", n)]
    return tickets, list(records.by_number(keys, _folder(round), ""))


def _short(ticket: Ticket) -> bytes:
    return records.sha256("".join(ticket).encode())[:32].encode()


class Tickets:
    """One process takes them in turns, and a list that it writes serves all of its tickets.

    A store may keep each writer that races for a key waiting for seconds.
    """

    def __init__(self) -> None:
        self._busy, self._last = False, (-1, list[bytes]())

    def _has(self, round: int, ticket: Ticket) -> bool:
        number, listed = self._last
        return number == round and _short(ticket) in listed

    def take(self, offer: Offer) -> Steps[None]:
        ours, folder = (offer.peer, offer.content), _folder(offer.round)
        yield Create(f"{folder}/{'-'.join(ours)}", b"")
        while self._busy:
            yield Sleep(0.25)
        self._busy = True
        try:
            for _ in range(TRIES):
                if self._has(offer.round, ours):
                    return
                tickets, lists = yield from _listed(offer.round)
                free = next(n for n in itertools.count() if n not in lists)
                data = b" ".join(map(_short, sorted({ours, *tickets[: _MOST - 1]})))
                self._last = offer.round, (yield Create(f"{folder}/{free}", data, _LARGEST)).split()
        finally:
            self._busy = False


def take(offer: Offer) -> Steps[None]:
    return Tickets().take(offer)


def receipt(offer: Offer) -> str:
    """A sealer writes it once it has taken the ticket of a peer with an outbox."""
    return f"{_folder(offer.round)}/{offer.peer}-{offer.content}-listed"


def order(round: int) -> Steps[dict[Ticket, int]]:
    """The first list that each ticket is in."""
    tickets, lists = yield from _listed(round)
    contents = yield Each([Get(f"{_folder(round)}/{n}", _LARGEST) for n in lists])
    first: dict[bytes, int] = {}
    for number, data in zip(lists, contents, strict=True):
        first = dict.fromkeys((data or b"").split(), number) | first
    return {ticket: first[_short(ticket)] for ticket in tickets if _short(ticket) in first}
