"""What the founder signs: the run, and the log of who may take part."""

import contextlib
import json
import re

import msgspec

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import judging, records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.records import (
    Agreement,
    Invalid,
    Manifest,
    Member,
    Members,
    Terms,
)
from sparseloco_jax.swarm.protocol.rules import History, Rules
from sparseloco_jax.swarm.protocol.verdicts import Damaged
from sparseloco_jax.swarm.store.retries import Store

RUN = "run.json"
COPIES = "copies/"
"""Each version of the log lies here too. Nothing else would show that a revocation was lost."""
_WITHOUT_A_VERSION = (
    "It may have revoked a peer. Restore it from a backup. Or delete it and any copy of it under "
    f"{COPIES}, and have the founder repeat the last `admit` or `revoke`."
)


def _open_terms(data: bytes) -> tuple[Terms, str]:
    version = records.format_of(data)
    if version not in (None, records.FORMAT) and not records.signed_as_now(data, Terms):
        raise UserError(
            f"The swarm uses version {version} of the protocol, and this release version "
            f"{records.FORMAT}. Install the release that its founder uses."
        )
    try:
        records.check_nesting(data)
        terms, founder = records.open_signed(data, Terms)
    except Invalid as error:
        raise UserError(
            f"The swarm's {RUN} is damaged or altered: {error}. A running peer will put it back "
            "within a round or two. If none runs, restore it from a backup."
        ) from None
    if json.loads(data)["body"]["settings"].keys() - vars(terms.settings).keys():
        raise UserError("The swarm has rules that this release does not know. Upgrade.")
    return terms, founder


class Charter:
    """A run's terms and its members, as read from the store."""

    def __init__(self, store: Store, founder: str | None = None, *, writes: bool = True) -> None:
        self.store, self.writes = store, writes
        data = store.get(RUN, records.LARGEST)
        if data is None and self.listed():
            raise Damaged([RUN])
        if data is None:
            raise UserError("This store holds no swarm. Start one with: sparseloco swarm init")
        self.terms, self.founder = _open_terms(data)
        if founder not in (None, self.founder):
            raise UserError(f"This swarm was founded by {self.founder}, not by {founder}.")
        self.held = {RUN: data}
        """The good bytes of all that has been read here."""
        self.members = Members(self.terms.id, 0, {})
        self._versions: dict[int, Members] = {}
        self._copies = self.listed(COPIES)
        self.keeps_proofs = 1 in self._copies
        """False if it was founded by a release that wrote no copies and signed no presences."""
        if not self.refresh().version:
            raise Damaged([records.members_key(1)])

    @property
    def history(self) -> History:
        return History(self.terms)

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
        keys = self.store.keys(f"{inside}members")
        found = (re.fullmatch(inside + r"members/([1-9][0-9]{0,8})", key) for key in keys)
        return {int(match[1]) for match in found if match}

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
            if records.open_signed(found or b"", Terms)[0].id != self.terms.id:
                raise UserError(f"The store holds another swarm now: its {RUN} was replaced.")
        for key in (RUN, newest) if self.writes else ():
            store.put_back(key, self.held[key])

    def read_members(self, version: int, inside: str = "") -> tuple[Members, bytes] | None:
        """None unless that object is the founder's."""
        data = self.store.get(inside + records.members_key(version), records.LARGEST) or b""
        with contextlib.suppress(Invalid):
            members, signer = records.open_signed(data, Members)
            if (signer, members.run, members.version) == (self.founder, self.terms.id, version):
                return members, data
        return None

    def version(self, version: int) -> Members | None:
        """A version of the log, from its copy if need be."""
        if version not in self._versions:
            key, first = records.members_key(version), self.read_members(version)
            found = first or self.read_members(version, COPIES) or self.read_members(version)
            if found is None:
                return None
            self._versions[version], self.held[key] = found
            if not first and self.writes:
                self.store.put_back(key, self.held[key])
        return self._versions[version]

    def was_the_founders(self, version: int) -> bool:
        """Whether a version that is not valid is damaged, rather than junk that anyone wrote."""
        if self.keeps_proofs and version not in self._copies:
            return False
        found = [
            self.store.get(inside + records.members_key(version), records.LARGEST)
            for inside in ("", COPIES)
        ]
        return any(records.remains_of(data or b"", Members, self.founder) for data in found)

    def admit(
        self, key: Key, peer: str, name: str | None = None, *, seals: bool | None = None
    ) -> Member:
        """Admits a public key, or changes the name or the rights of one that is admitted."""
        self._require_founder(key)
        if name is not None and not re.match(records.NAME, name):
            raise UserError(
                f"A name is up to 32 letters, digits, dots, dashes or underscores, not {name!r}."
            )
        while True:
            members = self.refresh()
            others = [m for other, m in members.table.items() if other != peer]
            if any(m.name == name and not m.revoked for m in others):
                raise UserError(f"Another peer is called {name} already.")
            slot = members.table[peer].slot if members.admits(peer) else self._free_slot(others)
            could_seal = peer not in members.table or members.table[peer].seals
            member = Member(
                name or members.name(peer), slot, could_seal if seals is None else seals
            )
            if self._append(key, peer, member):
                return member

    def _require_founder(self, key: Key) -> None:
        if key.public != self.founder:
            raise UserError(
                "Only the founder can admit and revoke. Give --key the file that `init` used."
            )

    def _free_slot(self, others: list[Member]) -> int:
        """One that was never used if there is any, or else that of a revoked peer."""
        slots = set(range(self.terms.settings.slots))
        free = slots - {m.slot for m in others} or slots - {m.slot for m in others if not m.revoked}
        if not free:
            raise UserError(f"All {len(slots)} slots of this swarm are taken. Revoke a peer first.")
        return min(free)

    def revoke(self, key: Key, who: str) -> Member:
        """Revokes a peer by name or public key."""
        self._require_founder(key)
        while True:
            table = self.refresh().table
            found = [p for p, m in table.items() if who.strip() in (p, m.name) and not m.revoked]
            if not found:
                admitted = sorted(m.name for m in table.values() if not m.revoked)
                names = ", ".join(admitted) or "nobody"
                raise UserError(f"No admitted peer has that name or key. Admitted: {names}.")
            old = table[found[0]]
            if self._append(key, found[0], Member(old.name, old.slot, old.seals, revoked=True)):
                return old

    def _append(self, key: Key, peer: str, member: Member) -> bool:
        """False if another change by the founder came first."""
        if self.members.table.get(peer) == member:
            return True
        version = self.members.version
        while True:
            version += 1
            members = Members(self.terms.id, version, {**self.members.table, peer: member})
            data = records.sign(members, key)
            stored = self.store.create(records.members_key(version), data, records.LARGEST)
            if stored == data:
                self.store.put_back(COPIES + records.members_key(version), data)
            if self.version(version):
                self.refresh()
                return stored == data

    def attested(self, data: bytes, round: int, attempt: int) -> Manifest:
        return judging.attested(self.terms, self.version, data, round, attempt)
