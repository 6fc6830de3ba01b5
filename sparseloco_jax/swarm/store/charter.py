"""What the founder signs: the run, and the log of who may take part."""

import json
import re

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.records import (
    Agreement,
    Invalid,
    Manifest,
    Member,
    Members,
    Terms,
)
from sparseloco_jax.swarm.store.retries import Store

RUN = "run.json"


class Charter:
    """A run and its members, as read from the store."""

    def __init__(self, store: Store, founder: str | None = None, *, writes: bool = True) -> None:
        data = store.get(RUN, records.LARGEST)
        if data is None:
            raise UserError("This store holds no swarm. Start one with: sparseloco swarm init")
        version = records.format_of(data)
        if version not in (None, records.FORMAT):
            raise UserError(
                f"The swarm uses version {version} of the protocol, and this release version "
                f"{records.FORMAT}. Install the release that its founder uses."
            )
        try:
            self.terms, self.founder = records.open_signed(data, Terms)
        except Invalid as error:
            raise UserError(f"The swarm's {RUN} is damaged or altered: {error}.") from None
        if json.loads(data)["body"]["settings"].keys() - vars(self.terms.settings).keys():
            raise UserError("The swarm has rules that this release does not know. Upgrade.")
        if founder not in (None, self.founder):
            raise UserError(f"This swarm was founded by {self.founder}, not by {founder}.")
        self.store, self.writes = store, writes
        self.members = Members(self.terms.id, 0, {})
        self._versions: dict[int, Members | None] = {}
        self.refresh()

    @property
    def genesis(self) -> Agreement:
        return Agreement(0, self.terms.state, self.terms.id, 0, {})

    def refresh(self) -> Members:
        """The newest version of the log."""
        found = [re.fullmatch(r"members/([1-9][0-9]{0,8})", k) for k in self.store.keys("members")]
        for version in sorted((int(match[1]) for match in found if match), reverse=True):
            if version <= self.members.version:
                break
            if members := self._version(version):
                self.members = members
        return self.members

    def _version(self, version: int) -> Members | None:
        if version not in self._versions:
            read = self.store.settle if self.writes else self.store.get
            data = read(f"members/{version}", records.LARGEST) or b""
            try:
                members, signer = records.open_signed(data, Members)
            except Invalid:
                return None
            if (signer, members.run, members.version) != (self.founder, self.terms.id, version):
                return None
            self._versions[version] = members
        return self._versions[version]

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
            stored = self.store.create(f"members/{version}", data, records.LARGEST)
            if self._version(version):
                self.refresh()
                return stored == data

    def attested(self, data: bytes, round: int, attempt: int) -> Manifest:
        """A manifest whose signatures hold: a sealer's, and a quorum's over its parent.

        This needs no payload, so it can be checked for ever.
        """
        manifest, sealer = records.open_signed(data, Manifest)
        if (manifest.run, manifest.round, manifest.attempt) != (self.terms.id, round, attempt):
            raise Invalid("made for another run, round or attempt")
        members = self._version(manifest.members)
        if members is None:
            raise Invalid("names a membership that does not exist")
        if not (members.admits(sealer) and members.table[sealer].seals):
            raise Invalid("its signer may not seal")
        peers = [c.offer.peer for c in manifest.contributions]
        if peers != sorted(set(peers)) or not all(map(members.admits, peers)):
            raise Invalid("counts a peer twice, or one that is not admitted")
        if not self.terms.settings.quorum <= len(peers) <= self.terms.settings.cap:
            raise Invalid("below the quorum or above the cap")
        for contribution in manifest.contributions:
            offer = contribution.offer
            if (offer.run, offer.round, offer.parent) != (self.terms.id, round, manifest.parent):
                raise Invalid("counts a payload of another round or state")
            # So a revoked sealer cannot hold on to the membership that admitted it.
            if offer.members > manifest.members:
                raise Invalid("names an outdated membership")
            if not offer.signed_with(contribution.signature):
                raise Invalid("counts a forged payload")
        return manifest
