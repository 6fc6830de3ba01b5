"""The founder's log: run.json, and then every admission, amendment and hand-over, in order.

Each entry is stored twice, since nothing else would show that the newest was lost. The numbers of
the objects may have gaps, where someone else had written junk.
"""

import contextlib
import itertools
import json
from collections.abc import Callable

import msgspec

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import keys, records
from sparseloco_jax.swarm.protocol.actions import Create, Each, Get, Keys, Mend, Say, Sleep, Steps
from sparseloco_jax.swarm.protocol.records import (
    Amendment,
    Damaged,
    Handover,
    Invalid,
    LogEntry,
    Members,
    Membership,
    R,
    Record,
    Signed,
    SignedOffer,
    Terms,
)
from sparseloco_jax.swarm.protocol.rules import History, Rules
from sparseloco_jax.swarm.protocol.settings import RULES

RUN, LOG, COPIES = "run.json", "log", "copies/"
NEWER = "The swarm has rules that this release does not know. Install a newer one."
_KINDS: dict[object, type[LogEntry]] = {
    kind.__struct_config__.tag: kind for kind in (Membership, Amendment, Handover)
}
_LOST = (
    "The founder wrote it. Restore it or its copy from a backup. If it was the last entry, you can "
    "instead delete both, and have the founder repeat that command."
)


class _Heading(Record, frozen=True):
    kind: str
    run: str = ""


def _understood(signed: Signed, kind: type[R] | None) -> R:
    """To pass over a record of the founder's, or a rule in it, would misread the swarm."""
    with contextlib.suppress(Invalid):
        if kind and set(json.loads(bytes(signed.body)).get("settings", ())) <= RULES:
            return records.parse(signed.body, kind)
    raise UserError(NEWER)


def _terms(data: bytes) -> Terms:
    records.check_nesting(data)
    signed = records.verified(data)
    if records.parse(signed.body, _Heading).kind != "terms":
        raise Invalid("another kind of record")
    if (terms := _understood(signed, Terms)).founder != signed.signer:
        raise Invalid("bad signature")
    return terms


def numbers(inside: str = "") -> Steps[set[int]]:
    """Of the log's objects, valid or not."""
    return set(records.by_number((yield Keys(inside + LOG)), inside + LOG, ""))


def read(*, writes: bool) -> Steps["Log"]:
    """With `writes`, it mends what it finds damaged, then and later."""
    found, reason = [], ""
    for name in RUN, COPIES + RUN:
        found.append(data := (yield Get(name)))
        try:
            log = Log(_terms(data or b""), writes=writes)
        except Invalid as error:
            reason = reason or str(error)
            continue
        log.held[RUN] = data
        yield from log.refresh(copies=True)
        if not log.members.version:
            raise Damaged([log.next_key], _LOST)
        if writes and name != RUN:
            yield Mend(RUN, data)
        return log
    version, *others = {records.format_of(data) for data in found if data is not None} or [None]
    if version not in (None, records.FORMAT) and not others:
        raise UserError(
            f"The swarm uses version {version} of the protocol, and this release version "
            f"{records.FORMAT}. Install the release that its founder uses."
        )
    if found[0] is not None:
        raise UserError(
            f"The swarm's {RUN} is damaged or altered: {reason}. A running peer will put it back "
            "within a round or two. If none runs, restore it from a backup."
        )
    if (yield from numbers()):
        raise Damaged([RUN])
    raise UserError("This store holds no swarm. Start one with: sparseloco swarm init")


class Log:
    """As far as it has been read. Several threads may refresh it: taking an entry twice is safe."""

    def __init__(self, terms: Terms, *, writes: bool) -> None:
        self.terms, self.writes, self.head = terms, writes, terms.hash
        self.held: dict[str, bytes] = {}
        """The good bytes of run.json and of each entry, by name."""
        self.versions = {0: Members(0, {})}
        self.handed_over: Callable[[], None] = lambda: None
        self._amendments: dict[int, Amendment] = {}
        self._handovers: dict[int, tuple[str, str]] = {}
        """The signer of each, and the key that it names."""
        self._signed = {terms.hash: b""}
        self._passed: set[int] = set()
        self._last = 0

    @property
    def members(self) -> Members:
        return self.versions[max(self.versions)]

    @property
    def amendments(self) -> list[Amendment]:
        return list(self._amendments.values())

    @property
    def history(self) -> History:
        return History(self.terms, self.amendments)

    def rules(self, round: int) -> Rules:
        return self.history.rules(round)

    @property
    def founders(self) -> list[str]:
        """Each key that has had the founder's rights, in order. Each has signed for these terms."""
        signers = [self.terms.founder, *(signer for signer, _ in self._handovers.values())]
        return [key for key, _ in itertools.groupby(signers)]

    @property
    def founder(self) -> str:
        return self.founders[-1]

    @property
    def offered_to(self) -> str | None:
        """The key that may accept the founder's rights."""
        signer, key = self._handovers.get(len(self._handovers), ("", ""))
        return key if key != signer else None

    @property
    def next_key(self) -> str:
        """What is lost if something names an entry that the log lacks."""
        return f"{LOG}/{self._last + 1}"

    def open(self, data: bytes, kind: type[R]) -> tuple[R, str]:
        """A peer's record, and the public key that signed it."""
        return records.open_signed(data, kind)

    def verifies(self, signed: SignedOffer) -> bool:
        offer = signed.offer
        return keys.verifies(offer.peer, records.message(offer.data), signed.signature)

    def proves_decided(self, followed: bool, hints: int, unreadable: bool) -> bool:
        """Only signatures do: anyone may have put the `hints`, or junk, into the store."""
        return followed

    @property
    def names(self) -> list[str]:
        """Of the objects that it should have in the store."""
        return [inside + key for key in self.held for inside in ("", COPIES)]

    def good_bytes(self, key: str) -> bytes | None:
        """Of an object of the founder's, or of its copy."""
        places = {records.manifest_key(a.round, a.attempt): a.hash for a in self.amendments}
        return (
            self._signed[places[key]] if key in places else self.held.get(key.removeprefix(COPIES))
        )

    def following(self, kind: type[LogEntry]) -> tuple[str, int, str]:
        """The first three fields of the next entry of this kind."""
        counts = {Amendment: len(self._amendments), Handover: len(self._handovers)}
        return self.terms.id, counts.get(kind, self.members.version) + 1, self.head

    def require_founder(self, key: keys.Key) -> Steps[None]:
        yield from self.refresh()
        if key.public != self.founder:
            which = f"of {self.founder}" if self.founders[1:] else "that `init` used"
            raise UserError(f"Only the founder can do that. Give --key the file {which}.")

    def refresh(self, *, copies: bool = False) -> Steps[None]:
        """Reads the new entries. Without `copies`, one request is enough if there are none."""
        listed = yield from numbers()
        if self._last and self._last not in listed:
            yield from self.audit()
        copied = (yield from numbers(COPIES)) if copies else listed
        new = sorted((listed | copied) - {n for n in self._passed if n <= self._last})
        found = (yield Each([Get(f"{LOG}/{n}") for n in new])) if new else []
        for number, data in zip(new, found, strict=True):
            yield from self._read(number, data, copied=number in copied)

    def _read(self, number: int, first: bytes | None, *, copied: bool) -> Steps[None]:
        key, found = f"{LOG}/{number}", [first]
        for name in COPIES + key, key:  # The first download may be damaged.
            if not self._entry(found[-1]):
                found.append((yield Get(name)))
        if (data := found[-1]) and (entry := self._entry(data)):
            if self._take(*entry, data) and data not in self.held.values():
                self.held[key], self._last = data, max(self._last, number)
                for name, fine in (key, data == first), (COPIES + key, copied):
                    if self.writes and not fine:
                        yield Mend(name, data)
        else:
            signers = filter(None, (self.founder, self.offered_to))
            pairs = itertools.product((x for x in found if x is not None), signers)
            if any(itertools.starmap(records.remains_of, pairs)):
                if found[1] is not None:
                    raise Damaged([key], _LOST)
                return  # Its copy may be on the way.
        self._passed.add(number)

    def _entry(self, data: bytes | None) -> tuple[LogEntry, str] | None:
        """With its signer, if that has the right to sign it now, or had when it was taken."""
        try:
            signed = records.verified(data or b"")
            label = records.parse(signed.body, _Heading)
        except Invalid:
            return None
        if label.run != self.terms.id or not label.kind.startswith("log/"):
            return None
        if signed.signer == self.founder or data in self._signed.values():
            return _understood(signed, _KINDS.get(label.kind)), signed.signer
        with contextlib.suppress(Invalid):
            if (entry := records.parse(signed.body, Handover)).key == signed.signer:
                return (entry, signed.signer) if entry.key == self.offered_to else None
        return None

    def _is_next(self, entry: LogEntry) -> bool:
        """False if another of its kind came first."""
        if entry.number < (expected := self.following(type(entry))[1]):
            return False
        if entry.number > expected or entry.previous not in self._signed:
            raise Damaged([self.next_key], _LOST)
        return True

    def _take(self, entry: LogEntry, signer: str, data: bytes) -> bool:
        """Says whether the entry counts, be it new or known."""
        if entry.hash in self._signed or not self._is_next(entry):
            return entry.hash in self._signed
        self._signed[entry.hash], self.head = data, entry.hash
        if isinstance(entry, Membership):
            table = self.versions[entry.number - 1].table | entry.changes
            self.versions[entry.number] = Members(entry.number, table, entry.hash)
        elif isinstance(entry, Amendment):
            self._amendments[entry.number] = entry
        elif isinstance(entry, Handover):
            self._handovers[entry.number] = signer, entry.key
            self.handed_over()
        return True

    def append(self, data: bytes) -> Steps[bool]:
        """Stores a signed entry. False if another has made it void."""
        yield from self.refresh()
        while data not in self.held.values():
            found = self._entry(data)
            if not (found and (found[0].hash in self._signed or self._is_next(found[0]))):
                return False
            taken = self._passed | (yield from numbers())
            number = next(n for n in itertools.count(self._last + 1) if n not in taken)
            if (yield Create(key := f"{LOG}/{number}", data)) == data:
                yield Mend(COPIES + key, data)
            yield from self.refresh()
        return True

    def is_amendment(self, data: bytes, round: int, attempt: int) -> Steps[bool]:
        """Whether this attempt at a manifest is the founder's amendment. If so, the log has it."""
        if not self.history.took(round, attempt) and b'"log/amendment"' in data:
            yield from self.refresh(copies=True)
            entry, signer = self._entry(data) or (None, "")
            here = isinstance(entry, Amendment) and (entry.round, entry.attempt) == (round, attempt)
            if entry and here and self._take(entry, signer, data) and self.writes:
                try:
                    yield from self.append(data)
                except UserError as error:
                    yield Say(f"An amendment was left for the founder to store. {error}")
        return self.history.took(round, attempt)

    def audit(self) -> Steps[None]:
        """Puts back run.json and the newest entry, unless the whole swarm is gone."""
        names = RUN, f"{LOG}/{self._last}"
        if (yield Each(list(map(Get, names)))) == [self.held[name] for name in names]:
            return
        yield Sleep(2)  # Someone may be in the middle of deleting it all.
        if (found := (yield Get(RUN))) is None and not (yield from numbers()):
            raise UserError(
                f"The store has been emptied: {RUN} and {LOG}/ are missing. Restore it from a "
                "backup, or start a new swarm from this peer's weights."
            )
        with contextlib.suppress(Invalid):
            if _terms(found or b"").id != self.terms.id:
                raise UserError(f"The store holds another swarm now: its {RUN} was replaced.")
        for name in names if self.writes else ():
            yield Mend(name, self.held[name])

    @property
    def file_hashes(self) -> dict[str, str]:
        """Of the files that the founder stored with the run, by names that are safe to write."""
        try:
            files = self.terms.config.get("files", {})
            return msgspec.convert(files, dict[records.Name, records.Hex])
        except msgspec.ValidationError:
            raise UserError(f"The swarm's {RUN} names its files wrongly.") from None
