"""The records in the store, their names, and their signatures. See docs/swarm-protocol.md."""

import contextlib
import hashlib
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, UnsetType

from sparseloco_jax.swarm.protocol.keys import Key, verifies
from sparseloco_jax.swarm.protocol.settings import RULES, Settings

FORMAT = 1
LARGEST = 2**23
"""Bytes in a record."""
MOST_WANTED = 32
MOST_CORPORA = 1024
_MOST_CONTAINERS = 10**4
_DEEPEST = 16
LARGEST_PART = 2**28
"""For readers that do not know the model, which gives the real limit."""
NAME = r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,31}\Z"

Hex = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Name = Annotated[str, msgspec.Meta(pattern=NAME)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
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


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    def encode(self) -> bytes:
        return msgspec.json.encode(self, order="sorted")

    @property
    def hash(self) -> str:
        return sha256(self.encode())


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


class Terms(Record, frozen=True):
    """What the founder fixes in run.json."""

    id: Hex
    settings: Settings
    over: Literal["senders", "replicas"]
    rounds: Count | None
    round_tokens: Count | None
    """What a peer trains on in a full round. A larger claim counts as this."""
    model: Hex
    """Names the shapes, the compressor and the outer optimizer."""
    state: Hex
    config: dict[str, Any]
    fragments: Annotated[int, msgspec.Meta(ge=2, le=256)] | UnsetType = UNSET
    layout: Literal[2] | UnsetType = UNSET
    """Of payloads and snapshots, and with it the arithmetic: 2 is in cells, and else strips."""
    portions: tuple[Portion, ...] | UnsetType = UNSET
    """One for each corpus. A swarm from before there were any keeps the rules that all of its
    peers know: it has no deals, no `Offer.read`, no `Turn.clip` and no `Manifest.trusted`."""


class Rollback(Record, frozen=True):
    """The milestone from which a swarm goes on."""

    round: Count
    state: Hex
    tokens: Count
    members: Count
    spares: Count
    """The newest snapshot of the history that is left. It and its later payloads are kept."""
    deals: tuple[Deal, ...] | UnsetType = UNSET


class Amendment(Record, frozen=True):
    """All the terms that can change, as they are from round `start`.

    It takes the place of an attempt at a manifest, so the store decides which of the two is first.
    """

    run: Hex
    number: Count
    previous: Hex
    """The hash of the amendment before, or the run's id."""
    round: Count
    attempt: Count
    start: Count
    progress: Count
    """The steps taken before `start`; in a loop of the founder's own, the rounds that count."""
    settings: dict[str, Any]
    """Not as `Settings`, whose later fields would change this record's hash."""
    config: dict[str, Any]
    rounds: Count | None
    round_tokens: Count | None
    rollback: Rollback | None

    @property
    def rules(self) -> Settings:
        return Settings(**self.settings)

    @property
    def understood(self) -> bool:
        return self.settings.keys() <= RULES


class Handover(Record, frozen=True):
    """That `key` signs all versions and amendments after these."""

    run: Hex
    number: Count
    previous: Hex
    key: Hex
    members: Count
    amendments: Count
    offered: Literal[True] | UnsetType = UNSET
    """Then nothing changes, but that `key` may sign the next entry, and so accept."""


class Member(Record, frozen=True):
    name: Name
    slot: Count
    seals: bool
    revoked: bool = False


class Members(Record, frozen=True):
    run: Hex
    version: Count
    table: dict[Hex, Member]
    founded_by: Hex | UnsetType = UNSET
    """The first founder's key. A later founder, by signing it, accepts the swarm."""

    def admits(self, peer: str) -> bool:
        return peer in self.table and not self.table[peer].revoked

    def name(self, peer: str) -> str:
        return self.table[peer].name if peer in self.table else peer[:12]


class Turn(Record, frozen=True):
    """The last time that a peer was in a manifest."""

    round: Count
    content: Hex
    used: bool
    count: Count
    """Of its turns so far."""
    by_fragment: tuple[tuple[int, Count], ...] | UnsetType = UNSET
    """With fragments: for each, the round of its last turn, or -1, and the count of its turns."""
    clip: Count | UnsetType = UNSET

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
    tokens: int = 0
    """That all peers together have trained on, by their own account."""
    deals: tuple[Deal, ...] | UnsetType = UNSET


class Presence(Record, frozen=True):
    """What a peer signs when it starts a round, or finds the run finished."""

    run: Hex
    round: Count
    previous: Hex
    """The hash of the manifest that brought it here."""
    parent: Hex
    """The hash of the agreement that it stands at."""


class Wanted(Record, frozen=True):
    """A request to put these objects back."""

    keys: Annotated[tuple[str, ...], msgspec.Meta(max_length=MOST_WANTED)]


class Offer(Record, frozen=True):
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
    read: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MOST_CORPORA)] | UnsetType = UNSET
    """For each corpus, the rows that it has read since its last turn."""

    @property
    def key(self) -> str:
        return f"{round_folder(self.round)}/payloads/{self.peer}-{self.hash}"

    def sign(self, key: Key) -> str:
        return key.sign(_message(Offer, self.encode()))

    def signed_with(self, signature: str) -> bool:
        return verifies(self.peer, _message(Offer, self.encode()), signature)


class Header(Record, frozen=True):
    """The first line of a payload's object. The first part follows it."""

    format: int
    offer: Offer
    signature: str
    parts: tuple[Hex, ...]


class Contribution(Record, frozen=True):
    offer: Offer
    signature: str
    weight: Count
    """0 for a valid payload that is not used."""
    clip: Count
    """The factor on its values, in units of 2**-16."""
    score: float | msgspec.UnsetType = msgspec.UNSET
    """The fall in held-out loss, by the sealer's account."""


class Exclusion(Record, frozen=True):
    peer: Hex | None
    reason: Annotated[str, msgspec.Meta(pattern=r"\A[ -~]{0,200}\Z")]


class Manifest(Record, frozen=True):
    run: Hex
    round: Count
    attempt: Count
    parent: Hex
    previous: Hex
    members: Count
    contributions: tuple[Contribution, ...]
    exponents: tuple[int, ...]
    exclusions: tuple[Exclusion, ...]
    amendments: Hex | UnsetType = UNSET
    """The hash of the last amendment before it."""
    trusted: Hex | UnsetType = UNSET
    """The contributor that the sealer goes by where two leave no median."""


class Snapshot(Record, frozen=True):
    format: int
    position: Agreement
    attempt: Count
    """Of the manifest in which a quorum signed this agreement."""
    parts: tuple[Hex, ...]


class Signed(Record, frozen=True):
    format: int
    signer: Hex
    signature: str
    body: msgspec.Raw


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def root(hashes: Iterable[str]) -> str:
    """One name for a list of parts."""
    return sha256("".join(hashes).encode())


def parse(data: bytes | msgspec.Raw, kind: type[R]) -> R:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        raise Invalid("malformed") from None


def format_of(data: bytes) -> int | None:
    """The version of a record, whatever else has changed in it."""
    try:
        return msgspec.json.decode(data, type=_Versioned).format
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return None


class _Versioned(msgspec.Struct):
    format: int


def _message(kind: type, body: bytes) -> bytes:
    name = "Run" if kind is Terms else kind.__name__  # As stored signatures have it.
    return f"sparseloco {FORMAT} {name}\n".encode() + body


def sign(record: Record, key: Key) -> bytes:
    body = record.encode()
    signature = key.sign(_message(type(record), body))
    return msgspec.json.encode(Signed(FORMAT, key.public, signature, msgspec.Raw(body)))


def open_signed(data: bytes, kind: type[R]) -> tuple[R, str]:
    """The record, and the public key that signed it."""
    signed = parse(data, Signed)
    if signed.format != FORMAT:
        raise Invalid("another version of the protocol")
    if not verifies(signed.signer, _message(kind, bytes(signed.body)), signed.signature):
        raise Invalid("bad signature")
    return parse(signed.body, kind), signed.signer


def signer_of(data: bytes, kind: type[Record]) -> str | None:
    """If its signature is one of this version of the protocol, whatever its label and body say."""
    try:
        signed = parse(data, Signed)
    except Invalid:
        return None
    valid = verifies(signed.signer, _message(kind, bytes(signed.body)), signed.signature)
    return signed.signer if valid else None


def remains_of(data: bytes, kind: type[Record], signer: str) -> bool:
    """Whether this looks like a record by `signer` that has rotted, or was cut short."""
    with contextlib.suppress(Invalid):
        open_signed(data, kind)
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


def part_key(round: int, peer: str, part: str) -> str:
    return f"parts/{round}/{peer}-{part}"


def snapshot_key(round: int, part: str) -> str:
    return f"snapshots/{round}/{part}"


def present_key(round: int, peer: str) -> str:
    return f"{round_folder(round)}/present/{peer}"


def members_key(version: int) -> str:
    return f"members/{version}"


def file_key(hash: str) -> str:
    return f"files/{hash}"
