"""The records in the store, their names, and their signatures. See docs/swarm-protocol.md.

What is signed and hashed is a record's bytes as they are stored, and those name its kind. So a
peer's record may gain fields. The founder's may not: a peer that ignored one would train on apart.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol.keys import Key, verifies
from sparseloco_jax.swarm.protocol.settings import Settings

FORMAT = 2
LARGEST = 2**23
"""Bytes in a record."""
LARGEST_PART = 2**28
"""For readers that do not know the model, which gives the real limit."""
LARGEST_REPORT = 4096
ONE = 2**16
"""The weight of a full round, and the clip factor that changes nothing."""
MOST_WANTED = 32
MOST_CORPORA = 1024
NAME = r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,31}\Z"
LEASE = r"leases/([0-9]{1,9})-([0-9a-f]{64})(?:-([0-9]{1,9}))?"
"""The round from which all is kept, the peer, and the newest snapshot at the last renewal."""
NOT_ITS_TURN = "over the cap: another peer's turn"
_MOST_CONTAINERS, _DEEPEST = 10**5, 16
_NO_SNAPSHOT = (
    "No whole snapshot comes after the damage. If a peer is still training, `sparseloco swarm "
    "verify STORE --repair` asks it to mend the store. If none is, restore from a backup."
)

Hex = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Name = Annotated[str, msgspec.Meta(pattern=NAME)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
Length = Annotated[float, msgspec.Meta(ge=0)]
Span = tuple[int, int]
"""The rows [start, stop)."""
R = TypeVar("R", bound="Record")


class Invalid(Exception):
    """An object breaks the rules. The message is the reason that is recorded."""


class Unreadable(Invalid):
    """Objects are missing, or are not what was signed. They are junk, or they were damaged."""

    def __init__(self, reason: str, keys: Iterable[str]) -> None:
        super().__init__(reason)
        self.keys = list(keys)


class Absent(Unreadable):
    """They are not there at all, so they may have been pruned."""


class Damaged(UserError):
    """Objects that the swarm's history needs have rotted, or are gone."""

    def __init__(self, keys: Iterable[str], advice: str = _NO_SNAPSHOT) -> None:
        self.keys = list(dict.fromkeys(keys))
        self.final = False
        """Whether running peers have been asked for them, in vain."""
        names = ", ".join(self.keys[:5]) + " and more" * (len(self.keys) > 5)
        super().__init__(f"In the swarm's store, damaged or missing: {names}. {advice}")


class Record(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """A default must be None, a boolean, 0, 1 or (): msgspec knows one by its identity."""

    @functools.cached_property
    def data(self) -> bytes:
        """The bytes that it was read from, or else those that it will be stored as."""
        return msgspec.json.encode(self, order="sorted")

    @functools.cached_property
    def hash(self) -> str:
        return sha256(self.data)


class Portion(Record, frozen=True):
    """How one corpus is dealt out. In a loop of one's own, a row is a round's data."""

    rows: Annotated[int, msgspec.Meta(ge=1, lt=2**28)] = 1
    """That a peer reads in a full round."""
    stint: Annotated[int, msgspec.Meta(ge=1, lt=2**53)] = 1
    """Rows that are best read by one peer, as they are fetched together."""


class Reserved(Record, frozen=True):
    slot: Count
    rows: tuple[Span, ...]
    pace: Count
    """The rows that it is expected to read in a round."""
    waited: Count
    """Rounds since its last turn."""


class Deal(Record, frozen=True):
    """The rows of one corpus that are still to be read."""

    free: tuple[Span, ...]
    reserved: tuple[Reserved, ...]


class Turn(Record, frozen=True):
    """The last time that a peer was in a manifest."""

    round: Count
    content: Hex
    used: bool
    count: Count
    """Of its turns so far."""
    by_fragment: tuple[tuple[int, Count], ...] = ()
    """With fragments: for each, the round of its last turn, or -1, and the count of its turns."""
    clipped: Count = 0
    """The share of its payload that was cut off, in units of 2**-16."""

    def of_fragment(self, fragment: int) -> tuple[int, int]:
        return self.by_fragment[fragment] if self.by_fragment else (self.round, self.count)


class Agreement(Record, frozen=True):
    """Everything that peers must agree on at the start of a round."""

    round: Count
    state: Hex
    manifest: Hex
    """The hash of the previous round's manifest, or the run's id."""
    members: Count
    turns: dict[Hex, Turn]
    tokens: int
    """That all peers together have trained on, by their own account."""
    deals: tuple[Deal, ...] = ()


class Terms(Record, frozen=True, forbid_unknown_fields=True, tag_field="kind", tag="terms"):
    """What the founder fixes in run.json, where its log begins."""

    id: Hex
    founder: Hex
    settings: Settings
    over: Literal["senders", "replicas"]
    rounds: Count | None
    round_tokens: Count | None
    """What a peer trains on in a full round. A larger claim counts as this."""
    model: Hex
    """Names the shapes, the compressor and the outer optimizer."""
    cells: Literal[1, 2, 4, 8, 16, 32, 64]
    """Into which a leaf is cut, at most."""
    portions: tuple[Portion, ...]
    """One for each corpus."""
    config: dict[str, Any]
    start: Agreement
    fragments: Annotated[int, msgspec.Meta(ge=1, le=256)] = 1
    unread: tuple[str, ...] = ()
    """Names in the config that neither the chains nor the loop read, so that none is amended."""
    milestones: tuple[Hex, ...] = ()
    """The hashes of agreements before `start` whose snapshots the founder vouches for."""
    continues: Hex | None = None
    """The hash of the run.json whose swarm led up to `start`."""


class LogEntry(Record, frozen=True, forbid_unknown_fields=True, tag_field="kind"):
    """Of the founder's log."""

    run: Hex
    number: Count
    """Among the entries of its kind, from 1."""
    previous: Hex
    """The hash of the newest entry that its writer knew, or of the terms."""


class Member(Record, frozen=True, forbid_unknown_fields=True):
    name: Name
    slot: Count
    seals: bool
    revoked: bool = False
    outbox: Annotated[str, msgspec.Meta(pattern=r"\A[ -~]{1,512}\Z")] | None = None
    """Where sealers read what it sends, if it does not write to the store."""


class Membership(LogEntry, frozen=True, tag="log/membership"):
    changes: dict[Hex, Member]


class Handover(LogEntry, frozen=True, tag="log/handover"):
    """The founder's offers its rights to `key`. That key's own accepts them."""

    key: Hex


class Rollback(Record, frozen=True, forbid_unknown_fields=True):
    """The milestone from which a swarm goes on."""

    round: Count
    state: Hex
    tokens: Count
    members: Count
    spares: Count
    """The newest snapshot of the history that is left. It and its later payloads are kept."""
    deals: tuple[Deal, ...] = ()


class Amendment(LogEntry, frozen=True, tag="log/amendment"):
    """All the terms that can change, as they are from round `start`.

    It takes the place of an attempt at a manifest, so the store decides which of the two is first.
    """

    round: Count
    attempt: Count
    start: Count
    progress: Count
    """The steps taken before `start`; in a loop of the founder's own, the rounds that count."""
    settings: Settings
    config: dict[str, Any]
    rounds: Count | None
    round_tokens: Count | None
    rollback: Rollback | None


class Members(NamedTuple):
    """As the log has them after so many changes."""

    version: int
    table: dict[str, Member]
    hash: str | None = None
    """Of the entry that made the last change."""

    def admits(self, peer: str) -> bool:
        return peer in self.table and not self.table[peer].revoked

    @property
    def sealers(self) -> set[str]:
        return {peer for peer, member in self.table.items() if member.seals and not member.revoked}

    def name(self, peer: str) -> str:
        return self.table[peer].name if peer in self.table else peer[:12]


class Presence(Record, frozen=True, tag_field="kind", tag="presence"):
    """What a peer signs when it starts a round, or finds the run finished."""

    run: Hex
    round: Count
    previous: Hex
    """The hash of the manifest that brought it here."""
    parent: Hex
    """The hash of the agreement that it stands at."""


class Report(Record, frozen=True, tag_field="kind", tag="report"):
    run: Hex
    round: Count
    """How many rounds had been decided."""
    figures: dict[str, float]


class Wanted(Record, frozen=True):
    """A request to put these objects back."""

    keys: Annotated[tuple[str, ...], msgspec.Meta(max_length=MOST_WANTED)]


class Offer(Record, frozen=True, tag_field="kind", tag="offer"):
    """What a peer signs about its payload."""

    run: Hex
    round: Count
    parent: Hex
    """The hash of the agreement that the payload was made for."""
    members: Count
    peer: Hex
    content: Hex
    tokens: Count
    size: Count
    training_ms: Count
    exchange_ms: Count
    """Of the round before. Like `size` and `training_ms`, it is only shown."""
    read: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MOST_CORPORA)] = ()
    """For each corpus, the rows that it has read since its last turn."""
    length: Length | None = None
    """With a stride: the norm of its pseudo-gradient, by its own account."""
    received: Count = 0
    """The bytes that it downloaded for the round before. It is only shown."""

    @property
    def key(self) -> str:
        return f"{round_folder(self.round)}/payloads/{self.peer}-{self.hash}"

    def signed(self, key: Key) -> tuple[msgspec.Raw, str]:
        """The first two fields of a `SignedOffer`."""
        return msgspec.Raw(self.data), key.sign(message(self.data))


class SignedOffer(Record, frozen=True, rename={"body": "offer"}):
    body: msgspec.Raw
    signature: str

    def __post_init__(self) -> None:
        self.offer  # noqa: B018  So that a malformed one spoils what holds it.

    @functools.cached_property
    def offer(self) -> Offer:
        return parse(self.body, Offer)


class Header(SignedOffer, frozen=True):
    """The first line of a payload's object. The first part follows it."""

    parts: tuple[Hex, ...]


class Contribution(SignedOffer, frozen=True):
    weight: Count
    """0 for a valid payload that is not used."""
    clip: Count
    """The factor on its values, in units of 2**-16."""
    score: float | None = None
    """The fall in held-out loss, by the sealer's account."""
    shown: float | None = None
    """How much further the loss falls on the rows that were dealt to its peer."""
    length: Length | None = None
    """As much of the offer's as its payload bears out."""


class Exclusion(Record, frozen=True):
    peer: Hex | None
    reason: Annotated[str, msgspec.Meta(pattern=r"\A[ -~]{0,200}\Z")]


class Manifest(Record, frozen=True, tag_field="kind", tag="manifest"):
    run: Hex
    round: Count
    attempt: Count
    parent: Hex
    previous: Hex
    members: Count
    contributions: tuple[Contribution, ...]
    exponents: tuple[int, ...]
    exclusions: tuple[Exclusion, ...]
    membership: Hex | None = None
    """The hash of that version of the members, so that no later one can make it valid."""
    amendments: Hex | None = None
    """The hash of the last amendment before it."""
    trusted: Hex | None = None
    """The contributor that the sealer goes by where two leave no median."""
    average: tuple[Hex, ...] = ()
    """With `keep`: the hash of each part of the thinned average, which is all that is applied."""
    handovers: Count = 0
    """With `keep`: those that its sealer knew, so that no later one can make it valid."""
    norm: Length | None = None
    """With a stride: that of the average."""
    rate: Length | None = None
    """With a stride: the factor on the average."""


class Snapshot(Record, frozen=True, rename={"body": "position"}):
    body: msgspec.Raw
    attempt: Count
    """Of the manifest in which a quorum signed this agreement."""
    parts: tuple[Hex, ...]

    @functools.cached_property
    def position(self) -> Agreement:
        return parse(self.body, Agreement)


class Signed(Record, frozen=True):
    format: int
    signer: Hex
    signature: str
    body: msgspec.Raw
    cosigned: Annotated[tuple[tuple[Hex, str], ...], msgspec.Meta(max_length=4096)] = ()
    """Further keys, each with its signature of the same body."""


class _Versioned(Record, frozen=True):
    format: int


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def root(hashes: Iterable[str]) -> str:
    """One name for a list of parts."""
    return sha256("".join(hashes).encode())


def parse(data: bytes | msgspec.Raw, kind: type[R]) -> R:
    try:
        record = msgspec.json.decode(data, type=kind)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        raise Invalid("malformed") from None
    vars(record)["data"] = bytes(data)
    return record


def format_of(data: bytes) -> int | None:
    """The version of a record, whatever else has changed in it."""
    try:
        return parse(data, _Versioned).format
    except Invalid:
        return None


def message(body: bytes) -> bytes:
    return b"sparseloco %d\n%b" % (FORMAT, body)


def sign(record: Record, key: Key, cosigned: Iterable[tuple[str, str]] = ()) -> bytes:
    signature, body = key.sign(message(record.data)), msgspec.Raw(record.data)
    return msgspec.json.encode(Signed(FORMAT, key.public, signature, body, tuple(cosigned)))


def verified(data: bytes) -> Signed:
    signed = parse(data, Signed)
    if signed.format != FORMAT:
        raise Invalid("another version of the protocol")
    if not verifies(signed.signer, message(bytes(signed.body)), signed.signature):
        raise Invalid("bad signature")
    return signed


def open_signed(data: bytes, kind: type[R]) -> tuple[R, str]:
    """The record, and the public key that signed it."""
    signed = verified(data)
    return parse(signed.body, kind), signed.signer


def remains_of(data: bytes, signer: str) -> bool:
    """Whether this looks like a record by `signer` that has rotted, or was cut short."""
    with contextlib.suppress(Invalid):
        verified(data)
        return False
    start = b'{"format":%d,"signer":"%b"' % (FORMAT, signer.encode())
    return signer.encode() in data or start.startswith(data) or not data.strip(b"\0")


def check_nesting(data: bytes) -> None:
    """Refuses JSON that is far larger, or deeper, as objects than any settings are."""
    depth = count = 0
    bare = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    for match in re.finditer(rb'"[^"]*"|([\[{])|([\]}])', bare):
        count += bool(match[1])
        depth += bool(match[1]) - bool(match[2])
        if not 0 <= depth <= _DEEPEST or count > _MOST_CONTAINERS:
            raise Invalid("its JSON has too many lists and tables, or nests them too deeply")


def exclusion(peer: str | None, reason: str) -> Exclusion:
    return Exclusion(peer, "".join(c if " " <= c <= "~" else "?" for c in reason[:200]))


def round_folder(round: int) -> str:
    return f"rounds/{round}"


def manifest_key(round: int, attempt: int) -> str:
    return f"{round_folder(round)}/manifest.{attempt}"


def present_key(round: int, peer: str) -> str:
    return f"{round_folder(round)}/present/{peer}"


def report_key(round: int, peer: str) -> str:
    return f"reports/{round}/{peer}"


def part_key(round: int, peer: str, part: str) -> str:
    return f"parts/{round}/{peer}-{part}"


def average_key(round: int, attempt: int, part: str) -> str:
    """Each attempt has its own, so that a later one cannot make an earlier one whole again."""
    return f"parts/{round}/average.{attempt}-{part}"


def snapshot_key(round: int, part: str = "index") -> str:
    return f"snapshots/{round}/{part}"


def file_key(hash: str) -> str:
    return f"files/{hash}"


def by_number(keys: Iterable[str], folder: str, rest: str = "/.+") -> dict[int, list[str]]:
    """Only names that a swarm writes, in order: the folder may hold someone else's files too."""
    found, name = collections.defaultdict(list), re.compile(f"{folder}/(0|[1-9][0-9]{{0,8}}){rest}")
    for match in filter(None, map(name.fullmatch, keys)):
        found[int(match[1])].append(match[0])
    return dict(sorted(found.items()))


_IN_A_ROUND = re.compile(
    r"rounds/\d+/(?:present/(H)|payloads/(H)-H|manifest\.(0|[1-9][0-9]{0,8})|(proposals/H-H)"
    r"|wanted/H)".replace("H", "[0-9a-f]{64}")
)


class Listing(NamedTuple):
    """A round's folder."""

    present: set[str]
    payloads: dict[str, list[str]]
    attempts: set[int]
    wanted: set[str]
    proposals: set[str]

    @property
    def free_attempt(self) -> int:
        return next(n for n in itertools.count() if n not in self.attempts)

    @classmethod
    def of(cls, keys: Iterable[str] = ()) -> "Listing":
        found = cls(set(), {}, set(), set(), set())
        for match in filter(None, map(_IN_A_ROUND.fullmatch, keys)):
            if match[1]:
                found.present.add(match[1])
            elif match[2]:
                found.payloads.setdefault(match[2], []).append(match[0])
            elif match[3]:
                found.attempts.add(int(match[3]))
            else:
                (found.proposals if match[4] else found.wanted).add(match[0])
        return found
