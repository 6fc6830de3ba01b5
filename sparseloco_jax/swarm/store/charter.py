"""What the founder signs: the run, who may take part, the amendments and the handovers."""

import contextlib
import json
from collections.abc import Mapping
from typing import Literal

import msgspec
from msgspec import UNSET, UnsetType

from sparseloco_jax.errors import UserError
from sparseloco_jax.settings import as_stored
from sparseloco_jax.swarm.protocol import judging, membership, records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.records import (
    Agreement,
    Amendment,
    Handover,
    Invalid,
    Manifest,
    Member,
    Members,
    Terms,
    Unreadable,
)
from sparseloco_jax.swarm.protocol.rules import History, Rules
from sparseloco_jax.swarm.protocol.settings import RULES, Settings
from sparseloco_jax.swarm.protocol.verdicts import Damaged
from sparseloco_jax.swarm.store import logs
from sparseloco_jax.swarm.store.logs import COPIES, UPGRADE, Log
from sparseloco_jax.swarm.store.retries import Store

RUN = "run.json"
_WITHOUT_A_VERSION = (
    "It may have revoked a peer. Restore it from a backup. Or delete it and any copy of it under "
    f"{COPIES}, and have the founder repeat the last `admit` or `revoke`."
)


def _open_terms(data: bytes) -> tuple[Terms, str]:
    version = records.format_of(data)
    if version not in (None, records.FORMAT) and not records.signer_of(data, Terms):
        raise UserError(
            f"The swarm uses version {version} of the protocol, and this release version "
            f"{records.FORMAT}. Install the release that its founder uses."
        )
    try:
        records.check_nesting(data)
        terms, founder = records.open_signed(data, Terms)
    except Invalid as error:
        if str(error) == "malformed" and records.signer_of(data, Terms):
            raise UserError(UPGRADE) from None
        raise UserError(
            f"The swarm's {RUN} is damaged or altered: {error}. A running peer will put it back "
            "within a round or two. If none runs, restore it from a backup."
        ) from None
    if _named_rules(data) - RULES:
        raise UserError(UPGRADE)
    rules = Settings(**as_stored(Settings, json.loads(data)["body"]["settings"]))
    return msgspec.structs.replace(terms, settings=rules), founder


def _named_rules(run: bytes) -> set[str]:
    """A release refuses a swarm that names a rule it does not know."""
    return set(json.loads(run)["body"]["settings"])


class Charter:
    """A run's terms and its members, as read from the store."""

    def __init__(self, store: Store, founder: str | None = None, *, writes: bool = True) -> None:
        self.store, self.writes = store, writes
        data = store.get(RUN, records.LARGEST)
        if data is None and self.listed():
            raise Damaged([RUN])
        if data is None:
            raise UserError("This store holds no swarm. Start one with: sparseloco swarm init")
        self.terms, self.first_founder = _open_terms(data)
        run = self.terms.id
        self.handovers: Log[Handover] = Log(
            store, "founders", Handover, run, self._signers_of_handover, writes=writes
        )
        self.amendments: Log[Amendment] = Log(
            store, "amendments", Amendment, run, self._signers_of_amendment, writes=writes
        )
        self.held = {RUN: data}
        """The good bytes of run.json, and of the versions that have been read here."""
        self.members = Members(self.terms.id, 0, {})
        self._versions: dict[int, Members] = {}
        self._copies = self.listed(COPIES)
        self.keeps_proofs = 1 in self._copies
        """False if it was founded by a release that wrote no copies and signed no presences."""
        self.handovers.refresh()
        if not self.refresh().version:
            raise Damaged([records.members_key(1)])
        if founder not in (None, self.first_founder) and not self._took_over(founder):
            raise UserError(f"This swarm was founded by {self.first_founder}, not by {founder}.")
        self.amendments.refresh()

    def _took_over(self, key: str | None) -> bool:
        """Anyone can sign a run.json and copy a hand-over, so the key must have named the first."""
        lasts = [*(h.members for h in self._in_force), self.members.version]
        signed = (self.version(n) for n in lasts if self._signer("members", n) == key)
        return any(members and members.founded_by == self.first_founder for members in signed)

    @property
    def _in_force(self) -> list[Handover]:
        return [handover for handover in self.handovers.entries if not handover.offered]

    @property
    def founders(self) -> list[str]:
        """Each key that has had the founder's rights, in order."""
        return [self.first_founder, *(handover.key for handover in self._in_force)]

    @property
    def founder(self) -> str:
        """The key that has them now."""
        return self.founders[-1]

    @property
    def offered_to(self) -> str | None:
        """The key that may accept them."""
        entries = self.handovers.entries
        return entries[-1].key if entries and entries[-1].key != self.founder else None

    def _signer(self, log: Literal["members", "amendments"], number: int) -> str:
        earlier = [h.key for h in self._in_force if getattr(h, log) < number]
        return earlier[-1] if earlier else self.first_founder

    def _signers_of_handover(self, _: int) -> list[str]:
        return [key for key in (self.founder, self.offered_to) if key]

    def _signers_of_amendment(self, number: int) -> list[str]:
        self.handovers.refresh()
        return [self._signer("amendments", number)]

    def good_bytes(self, key: str) -> bytes | None:
        """Of an object of the founder's, or of its copy."""
        held, key = self.held | self.handovers.held | self.amendments.held, key.removeprefix(COPIES)
        places = {records.manifest_key(a.round, a.attempt): a for a in self.amendments.entries}
        return held.get(f"amendments/{places[key].number}" if key in places else key)

    @property
    def history(self) -> History:
        return History(self.terms, list(self.amendments.entries))

    def rules(self, round: int) -> Rules:
        return self.history.rules(round)

    @property
    def genesis(self) -> Agreement:
        return Agreement(0, self.terms.state, self.terms.id, 0, {})

    @property
    def file_hashes(self) -> dict[str, str]:
        """Of the files that the founder stored with the run, by names that are safe to write."""
        try:
            return msgspec.convert(
                self.terms.config.get("files", {}), dict[records.Name, records.Hex]
            )
        except msgspec.ValidationError:
            raise UserError(f"The swarm's {RUN} names its files wrongly.") from None

    def file(self, name: str) -> bytes:
        key = records.file_key(hash := self.file_hashes[name])
        data = self.store.get(key, records.LARGEST_PART) or b""
        if records.sha256(data) != hash:
            raise Damaged([key], f"It is the founder's {name}. Restore it from a backup.")
        return data

    def listed(self, inside: str = "") -> set[int]:
        """The versions of the log that have an object, valid or not."""
        return logs.numbers(self.store, f"{inside}members")

    def refresh(self) -> Members:
        """The newest version of the log."""
        listed = self.listed()
        if self.members.version and self.members.version not in listed:
            self.audit()
        for version in sorted(listed | self._copies, reverse=True):
            if version <= self.members.version:
                break
            if members := self.version(version):
                self.members = members
            elif self.was_the_founders(version):  # It may have revoked someone.
                raise Damaged([records.members_key(version)], _WITHOUT_A_VERSION)
        return self.members

    def audit(self) -> None:
        """Puts back run.json and the newest members, unless the whole swarm is gone."""
        store, newest = self.store, records.members_key(self.members.version)
        self._copies = self.listed(COPIES)
        if all(store.get(key, records.LARGEST) == self.held[key] for key in (RUN, newest)):
            return
        store.clock.sleep(2)  # Someone may be in the middle of deleting it all.
        found = store.get(RUN, records.LARGEST)
        if found is None and not self.listed():
            raise UserError(
                f"The store has been emptied: {RUN} and members/ are missing. Restore it from a "
                "backup, or start a new swarm from this peer's weights."
            )
        with contextlib.suppress(Invalid):
            terms, signer = records.open_signed(found or b"", Terms)
            if terms.id != self.terms.id:
                raise UserError(f"The store holds another swarm now: its {RUN} was replaced.")
            newer = found and _named_rules(found) > _named_rules(self.held[RUN])
            if found and newer and signer == self.first_founder:
                _open_terms(found)
                self.held[RUN] = found
        for key in (RUN, newest) if self.writes else ():
            store.mend(key, self.held[key])

    def read_members(self, version: int, inside: str = "") -> tuple[Members, bytes] | None:
        """None unless that object is the founder's."""
        data = self.store.get(inside + records.members_key(version), records.LARGEST) or b""
        members = logs.founders_record(data, Members, self._signer("members", version))
        valid = members and (members.run, members.version) == (self.terms.id, version)
        return (members, data) if members and valid else None

    def version(self, version: int) -> Members | None:
        """A version of the log, from its copy if need be."""
        if version not in self._versions:
            if version > self.members.version > 0:
                self.handovers.refresh()
            key, first = records.members_key(version), self.read_members(version)
            found = first or self.read_members(version, COPIES) or self.read_members(version)
            if found is None:
                return None
            self._versions[version], self.held[key] = found
            if not first and self.writes:
                self.store.mend(key, self.held[key])
        return self._versions[version]

    def was_the_founders(self, version: int) -> bool:
        """Whether a version that is not valid is damaged, rather than junk that anyone wrote."""
        if self.keeps_proofs and version not in self._copies:
            return False
        found = [
            self.store.get(inside + records.members_key(version), records.LARGEST)
            for inside in ("", COPIES)
        ]
        signer = self._signer("members", version)
        return any(records.remains_of(data or b"", Members, signer) for data in found)

    def admit(
        self, key: Key, peer: str, name: str | None = None, *, seals: bool | None = None
    ) -> Member:
        """Admits a public key, or changes the name or the rights of one that is admitted."""
        self.admit_all(key, {peer: name}, seals=seals)
        return self.members.table[peer]

    def admit_all(
        self, key: Key, names: Mapping[str, str | None], *, seals: bool | None = None
    ) -> None:
        """All of these public keys, in one version, or none."""
        self.require_founder(key)
        while True:
            members = self.refresh()
            for peer, name in names.items():
                members = membership.admitted(members, self.terms.settings.slots, peer, name, seals)
            if self._append(key, members.table):
                return

    def require_founder(self, key: Key) -> None:
        self.handovers.refresh()
        if key.public != self.founder:
            which = f"of {self.founder}" if self._in_force else "that `init` used"
            raise UserError(f"Only the founder can do that. Give --key the file {which}.")

    def offer(self, key: Key, new: str) -> None:
        """Lets `new` accept the founder's rights. The founder's own key withdraws an offer."""
        while True:
            self.require_founder(key)
            if new == self.founder and not self.offered_to:
                raise UserError("That key is the founder's already.")
            self.shut_out_earlier_releases(key)
            if new == self.offered_to or self._hand_over(key, new, offered=True):
                return

    def accept(self, key: Key) -> None:
        """From now on, only `key` can admit, revoke, amend and hand over."""
        while key.public != self.founder:
            if key.public != self.offered_to:
                raise UserError(
                    "The swarm is not offered to this key. Give --key the right file, or ask the "
                    f"founder to hand over to {key.public}."
                )
            self._hand_over(key, key.public, offered=UNSET)
        while not self._append(key, self.refresh().table):
            pass

    def _hand_over(self, key: Key, new: str, offered: Literal[True] | UnsetType) -> bool:
        """False if another entry came first, so an offer is either accepted or withdrawn."""
        log, previous = self.handovers, self.handovers.head
        number = log.free_number()
        self.amendments.refresh()
        last = self.refresh().version, self.amendments.last
        handover = Handover(self.terms.id, number, previous, new, *last, offered)
        log.refresh()  # After the number is chosen, which must not pass over a valid entry.
        if log.head == previous:
            self.store.create(
                f"{log.folder}/{number}", records.sign(handover, key), records.LARGEST
            )
            log.refresh()
        return handover in log.entries

    def shut_out_earlier_releases(self, key: Key) -> None:
        """They would pass over amendments and handovers as junk, and train on apart.

        Those that start refuse a run.json that names today's rules. Those that are running find
        themselves revoked, in the newest version of the members that they can read.
        """
        if key.public != self.first_founder:
            return
        if _named_rules(self.held[RUN]) != RULES:
            data = records.sign(self.terms, key)
            if not self.store.put_back(RUN, data, quietly=True):
                raise UserError(f"An earlier release founded this swarm: {RUN} must be writable.")
            self.held[RUN] = data
        if not self.keeps_proofs and not self.refresh().founded_by:
            old, version = self.members, max(self.listed()) + 1
            table = {p: msgspec.structs.replace(m, revoked=True) for p, m in old.table.items()}
            if self._write(key, Members(old.run, version + 1, old.table, key.public)):
                self._write(key, Members(old.run, version, table))
            self.refresh()

    def revoke(self, key: Key, who: str) -> Member:
        """Revokes a peer by name or public key."""
        self.require_founder(key)
        while True:
            table = self.refresh().table
            found = [p for p, m in table.items() if who.strip() in (p, m.name) and not m.revoked]
            if not found:
                admitted = sorted(m.name for m in table.values() if not m.revoked)
                names = ", ".join(admitted) or "nobody"
                raise UserError(f"No admitted peer has that name or key. Admitted: {names}.")
            old = table[found[0]]
            if self._append(key, table | {found[0]: msgspec.structs.replace(old, revoked=True)}):
                return old

    def _append(self, key: Key, table: dict[str, Member]) -> bool:
        """False if another change by the founder came first."""
        version = self.members.version
        if self.members.table == table and self._signer("members", version) == key.public:
            return True
        while True:
            version += 1
            known = self.members.founded_by or self.handovers.entries
            members = Members(self.terms.id, version, table, self.first_founder if known else UNSET)
            written = self._write(key, members)
            if self.version(version):
                self.refresh()
                return written
            self.require_founder(key)

    def _write(self, key: Key, members: Members) -> bool:
        name, data = records.members_key(members.version), records.sign(members, key)
        if written := self.store.create(name, data, records.LARGEST) == data:
            self.store.put_back(COPIES + name, data)
        return written

    def is_amendment(self, data: bytes, round: int, attempt: int) -> bool:
        """Whether this attempt at a manifest is the founder's amendment. If so, the log has it."""
        if not self.history.took(round, attempt) and records.signer_of(data, Amendment):
            self.amendments.refresh()
            self.handovers.refresh()
            found = logs.founders_record(data, Amendment, self.founder)
            if found and (found.round, found.attempt) == (round, attempt):
                self.amendments.extend(found, data)
        return self.history.took(round, attempt)

    def attested(self, data: bytes, round: int, attempt: int) -> Manifest:
        try:
            return judging.attested(self.history, self.version, data, round, attempt)
        except Invalid as error:
            if str(error) != judging.OTHER_AMENDMENTS:
                raise
        self.amendments.refresh()
        pin = records.open_signed(data, Manifest)[0].amendments
        if pin and pin not in (amendment.hash for amendment in self.amendments.entries):
            key = f"{self.amendments.folder}/{self.amendments.last + 1}"
            raise Unreadable("names an amendment that does not exist", [key])
        return judging.attested(self.history, self.version, data, round, attempt)
