"""All that the protocol can ask of the world.

Its procedures are generators. One yields an action, and is sent the event that answers it, or is
thrown the error. `Store.run` carries out the first group, and `Peer` the second.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from sparseloco_jax.swarm.protocol.records import (
    LARGEST,
    Agreement,
    Header,
    Manifest,
    Snapshot,
    Span,
)
from sparseloco_jax.swarm.protocol.rules import Rules

T = TypeVar("T")
Steps = Generator[Any, Any, T]


class Get(NamedTuple):
    """Gives the object, None if it is absent, or no bytes if it is larger than `limit`."""

    key: str
    limit: int = LARGEST


class Keys(NamedTuple):
    """Gives the names of all objects under a folder."""

    folder: str


class Create(NamedTuple):
    """Writes an object unless it exists. Gives what is stored, whoever wrote it."""

    key: str
    data: bytes
    limit: int = LARGEST


class Mend(NamedTuple):
    """Makes an object hold its only right content. Gives whether the store allowed that."""

    key: str
    data: bytes


class Discard(NamedTuple):
    key: str


class Hint(NamedTuple):
    """Tells readers that cannot list a folder of these objects in it."""

    folder: str
    keys: Sequence[str]


class Post(NamedTuple):
    """Writes an object of this peer's outbox, over the last of that name."""

    name: str
    data: bytes


class Outbox(NamedTuple):
    """Another peer's outbox."""

    address: str
    folder: str
    seconds: float
    """For each request."""
    private: bool


class Collect(NamedTuple):
    """As `Get`, of an outbox, and only once. If that fails, it raises `Invalid`."""

    source: Outbox
    name: str
    limit: int


class Background(NamedTuple):
    """Starts a procedure that raises nothing, and does not wait for it."""

    job: Steps[None]


class Each(NamedTuple):
    """Carries out several actions or procedures at once. Gives the list of what they give."""

    jobs: Sequence[Any]


class Now(NamedTuple):
    """Gives the seconds on this peer's own clock."""


class Sleep(NamedTuple):
    seconds: float


class Say(NamedTuple):
    text: str


class Restore(NamedTuple):
    """Replaces the anchor, and keeps all from `round` on from being pruned until `Arrive`."""

    snapshot: Snapshot
    round: int


class Arrive(NamedTuple):
    """This peer has reached the open round."""


class Enter(NamedTuple):
    """Tells the anchor which round payloads are for. Gives the number of their parts."""

    rules: Rules


class Upload(NamedTuple):
    """Sends the payload in this peer's journal."""

    header: Header


class Relay(NamedTuple):
    """Copies a payload from an outbox into the store. `Invalid` if it is not as signed."""

    source: Outbox
    header: Header
    whole: bool
    """Or else only the header goes there, and the parts stay with this peer."""


class Download(NamedTuple):
    """Gives what `check` makes of a payload's first object, or else raises `Unreadable`."""

    round: int
    key: str
    check: Callable[[bytes], object]


class Check(NamedTuple):
    """Downloads all parts of these payloads. Gives for each part a `Measure` or a `Fault`."""

    headers: list[Header]


class Thinned(NamedTuple):
    """A thinned average in the store."""

    round: int
    attempt: int
    parts: tuple[str, ...]


class Sum(NamedTuple):
    """What a round's average is made of."""

    counted: list[tuple[Header, int, int]]
    """Payloads, with their weights and clip factors."""
    exponents: tuple[int, ...]
    thinned: Thinned | None = None
    """In their place."""


class Thin(NamedTuple):
    """Sees that the store has this sum's thinned average, and gives the hashes of its parts."""

    sum: Sum
    attempt: int


class CheckThinned(NamedTuple):
    """As `Check`, for one average."""

    thinned: Thinned


class Recall(NamedTuple):
    """Fetches a past round's average, to refund what it left out. Gives whether it could."""

    rules: Rules
    thinned: Thinned


class Squares(NamedTuple):
    """Gives the sum of the squares of an average."""

    sum: Sum


class Score(NamedTuple):
    """Gives how much each payload, times its factor, lowers the held-out loss."""

    tried: list[tuple[Header, int]]


class ScoreOn(NamedTuple):
    """As `Score`, for one payload, on those of each corpus's `rows` that `seed` picks."""

    header: Header
    factor: int
    rows: list[list[Span]]
    seed: int


class Preserve(NamedTuple):
    """The state is about to change. Writes a snapshot of it, if that falls to this peer."""

    agreement: Agreement
    attempt: int
    sealed: bool


class Apply(NamedTuple):
    """Takes a manifest's outer step. Gives the new state's hash."""

    manifest: Manifest
    signed: bytes
    sum: Sum


class PutBack(NamedTuple):
    """Mends an object from this peer's downloads. Gives whether it could."""

    key: str


class MakeUpFor(NamedTuple):
    """Sees that a snapshot comes after these objects, which nobody could put back."""

    keys: list[str]
    agreement: Agreement


class Stall(NamedTuple):
    """The round has been below its quorum for a while, perhaps for want of a snapshot."""

    agreement: Agreement
    attempt: int
