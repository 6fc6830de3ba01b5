"""The order in which payloads existed, which tells an original from its copy.

Before a peer uploads anything, it leaves a ticket that names its payload's hash, and sees that
ticket written into one of the round's numbered lists. A list is written once, so a payload that is
made after that can only be in a later one. Nothing is signed: a hash cannot be named in advance.
"""

import itertools
import re

from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import Offer
from sparseloco_jax.swarm.protocol.scoring import TICKET_TRIES
from sparseloco_jax.swarm.store.retries import Store

_MOST = 8192
_LARGEST = 33 * _MOST


def _folder(round: int) -> str:
    return f"{records.round_folder(round)}/tickets"


def _listed(store: Store, round: int) -> tuple[list[tuple[str, str]], list[int]]:
    """The tickets, as peer and content, and the numbers of the lists."""
    names = [key.rpartition("/")[2] for key in store.keys(_folder(round))]
    tickets = [(n[:64], n[65:]) for n in names if re.fullmatch("[0-9a-f]{64}-[0-9a-f]{64}", n)]
    return tickets, sorted(int(n) for n in names if re.fullmatch("0|[1-9][0-9]{0,8}", n))


def _short(ticket: tuple[str, str]) -> bytes:
    return records.sha256("".join(ticket).encode())[:32].encode()


def take(store: Store, offer: Offer) -> None:
    ours, folder = (offer.peer, offer.content), _folder(offer.round)
    store.create(f"{folder}/{'-'.join(ours)}", b"")
    for _ in range(TICKET_TRIES):
        tickets, lists = _listed(store, offer.round)
        free = next(n for n in itertools.count() if n not in lists)
        data = b" ".join(map(_short, sorted({ours, *tickets[: _MOST - 1]})))
        if _short(ours) in store.create(f"{folder}/{free}", data, _LARGEST).split():
            return


def order(store: Store, round: int) -> dict[tuple[str, str], int]:
    """The first list that each ticket is in."""
    tickets, lists = _listed(store, round)
    contents = store.clock.parallel(lambda n: store.get(f"{_folder(round)}/{n}", _LARGEST), lists)
    first: dict[bytes, int] = {}
    for number, data in zip(lists, contents, strict=True):
        first = dict.fromkeys((data or b"").split(), number) | first
    return {ticket: first[_short(ticket)] for ticket in tickets if _short(ticket) in first}
