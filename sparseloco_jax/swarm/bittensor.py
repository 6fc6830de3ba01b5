"""A swarm whose contributors are the members of a Bittensor subnet, and are paid by its weights.

It uses only the swarm's public names, and keeps nothing: each pass compares the chain with the
founder's log. So a member's name has to say how it came. `sn7.HOTKEY` was admitted from subnet 7,
and `sn7.HOTKEY.left` was revoked for leaving it. All other members are the founder's own affair.
"""

import contextlib
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from sparseloco_jax import swarm
from sparseloco_jax.errors import UserError, require

bt = require("bittensor", "bittensor")

_TAG = b"sl1"
_SMALL_FIELD, _LARGEST_FIELD = 128, 512
LONGEST_OUTBOX = _LARGEST_FIELD - len(_TAG) - 32 - 64
SETTLING = 50
"""Blocks before a hotkey's later commitment counts, so that none can flood the founder's log."""
WEIGHTS_EVERY = 100
"""Blocks, at least. With commit-reveal, the chain holds only ten unrevealed sets of a hotkey."""
PAID_ROUNDS = 50
"""A rating outlasts the work, so only peers that were scored in these last rounds are paid."""
_RETRY = 25
_LEFT = ".left"
_log = logging.getLogger(__name__)


class SwarmKey(Protocol):
    public: str

    def sign(self, message: bytes) -> str: ...


class Commitment(NamedTuple):
    """Of a registered hotkey, signed by the swarm key that it names."""

    block: int
    uid: int
    name: str
    key: str
    outbox: str


def _message(netuid: int, hotkey: str, outbox: bytes) -> bytes:
    """It names the hotkey, so a copy under another hotkey proves nothing."""
    return b"sparseloco bittensor\n%d\n%b\n%b" % (netuid, hotkey.encode(), outbox)


def _field(registration: Any) -> bytes:
    """The SDK's own decoders read a whole subnet at once, and one odd entry can make them fail."""
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        [field] = registration["info"]["fields"]
        [(kind, value)] = field.items()
        if "Raw" in kind:
            return bytes.fromhex(value.removeprefix("0x"))
    return b""


def _opened(data: bytes, netuid: int, hotkey: str) -> tuple[str, str] | None:
    """The swarm key and the outbox."""
    body = data.removeprefix(_TAG)
    key, signature, outbox = body[:32], body[32:96], body[96:]
    if data.startswith(_TAG) and re.fullmatch(rb"[ -~]+", outbox):
        with contextlib.suppress(InvalidSignature, ValueError):
            message = _message(netuid, hotkey, outbox)
            Ed25519PublicKey.from_public_bytes(key).verify(signature, message)
            return key.hex(), outbox.decode()
    return None


def shares(ratings: Mapping[int, float]) -> dict[int, float]:
    """By the cube of each rating: a free rider's is the lowest, but is not always below 0."""
    cubes = {uid: rating**3 for uid, rating in ratings.items() if rating > 0}
    return {uid: cube / sum(cubes.values()) for uid, cube in cubes.items()}


class Subnet:
    """As one of its registered hotkeys sees it. `client` is the SDK's `SyncClient`."""

    def __init__(self, client: Any, netuid: int, wallet: Any) -> None:
        self.client, self.netuid, self.wallet = client, netuid, wallet
        self.hotkey: str = wallet.hotkey.ss58_address

    def _uids(self, block: int) -> dict[str, int]:
        """The wrong network or subnet would look like one that everybody has left."""
        uids = self.client.query_map(bt.storage.SubtensorModule.Uids, [self.netuid], block=block)
        if self.hotkey not in (uids := {str(hotkey): int(uid) for hotkey, uid in uids}):
            raise UserError(
                f"The hotkey {self.hotkey} is not registered on subnet {self.netuid} of "
                f"{self.client.network}. Check --netuid, --network and --wallet."
            )
        return uids

    def commitments(self) -> tuple[int, list[Commitment]]:
        """The last final block, and the valid commitments there, the oldest first."""
        block, found = self.client.finalized_block, []
        uids, item = self._uids(block), bt.storage.Commitments.CommitmentOf
        for hotkey, entry in self.client.query_map(item, [self.netuid], block=block):
            if hotkey in uids and (opened := _opened(_field(entry), self.netuid, hotkey)):
                name = f"sn{self.netuid}.{hotkey[:19]}"
                found.append(Commitment(int(entry["block"]), uids[hotkey], name, *opened))
        return block, sorted(found)

    def commit(self, key: SwarmKey, outbox: str, *, dry_run: bool = False) -> str:
        """Publishes a contributor's swarm key and outbox. Returns what happened, in words."""
        if not re.fullmatch(f"[ -~]{{1,{LONGEST_OUTBOX}}}", outbox):
            raise UserError(f"A commitment holds an address of up to {LONGEST_OUTBOX} characters.")
        self._uids(self.client.block)
        signature = key.sign(_message(self.netuid, self.hotkey, outbox.encode()))
        data = _TAG + bytes.fromhex(key.public + signature) + outbox.encode()
        what = f"the swarm key {key.public} and the outbox {outbox} under {self.hotkey}"
        item = bt.storage.Commitments.CommitmentOf
        # Each commitment uses up some of the hotkey's space for the epoch.
        if _field(self.client.query(item, [self.netuid, self.hotkey])) == data:
            return f"The chain already has {what}."
        if dry_run:
            return f"Would commit {what}."
        info = {"fields": [{f"Raw{len(data)}" if len(data) <= _SMALL_FIELD else "BigRaw": data}]}
        call = bt.calls.Commitments.set_commitment(self.netuid, info)
        self.client.submit_call(call, self.wallet, signer="hotkey").raise_for_failure()
        return f"Committed {what}."

    def blocks_until_weights(self) -> int:
        """By the chain's own record, so that a restart changes nothing."""
        block, items = self.client.block, bt.storage.SubtensorModule
        uid = self._uids(block)[self.hotkey]
        limit, updates = (
            self.client.query(item, [self.netuid], block=block)
            for item in (items.WeightsSetRateLimit, items.LastUpdate)
        )
        last = int(updates[uid]) if uid < len(updates or ()) else 0
        return last and max(last + max(int(limit or 0), WEIGHTS_EVERY) - block, 0)

    def set_weights(self, weights: Mapping[int, float], *, dry_run: bool) -> None:
        """The SDK fits them to the subnet's limits, and seals them if it has commit-reveal."""
        version = self.client.query(bt.storage.SubtensorModule.WeightsVersionKey, [self.netuid])
        intent = bt.SetWeights(self.netuid, weights=dict(weights), version_key=int(version or 0))
        if dry_run:
            self.client.plan(intent, self.wallet)
        else:
            self.client.execute(intent, self.wallet).raise_for_failure()


class Validator:
    """Carries a subnet's members into a swarm, and the swarm's ratings back."""

    def __init__(self, store: str, subnet: Subnet, key: Path | None, *, dry_run: bool) -> None:
        """`key` is the founder's key file."""
        self._store, self._subnet, self._key, self._dry_run = store, subnet, key, dry_run
        self._refused: dict[Commitment, int] = {}
        self._tried_weights = -_RETRY

    def _say(self, done: str, would: str, what: str) -> None:
        _log.info(f"{f'Would {would}' if self._dry_run else done} {what}.")

    def _is_ours(self, member: Any) -> bool:
        name = rf"sn{self._subnet.netuid}\.\w{{19}}({re.escape(_LEFT)})?"
        return bool(re.fullmatch(name, member.name)) and not member.seals

    def _one_for_each_key(
        self, commitments: Iterable[Commitment], members: Mapping[str, Any]
    ) -> dict[str, Commitment]:
        """A key that has signed for two hotkeys stays with the first, and is paid once."""
        found: dict[str, Commitment] = {}
        for each in commitments:
            if each.key not in found or (
                each.key in members and members[each.key].name == each.name
            ):
                found[each.key] = each
        return found

    def follow_members(self, founder: str) -> None:
        """Admits who has come, and revokes who has gone. `founder` is a public key."""
        block, commitments = self._subnet.commitments()
        members = swarm.members(self._store)
        ours = {key: m for key, m in members.items() if key != founder and self._is_ours(m)}
        banned = {m.name for m in members.values() if m.revoked and not m.name.endswith(_LEFT)}
        wanted = {
            key: each
            for key, each in self._one_for_each_key(commitments, members).items()
            if each.name not in banned
            and (key not in members or (key in ours and ours[key].name not in banned))
        }
        known = {m.name.removesuffix(_LEFT) for m in ours.values()}
        young = {c.name for c in wanted.values() if c.name in known and block - c.block < SETTLING}
        stay = {(c.key, c.name) for c in wanted.values()}
        for key, member in ours.items():
            if not (member.revoked or member.name in young or (key, member.name) in stay):
                self._revoke(key, member.name.removesuffix(_LEFT))
        self._refused = {c: when for c, when in self._refused.items() if block - when < _RETRY}
        for key, each in wanted.items():
            has = (m := ours.get(key)) and not m.revoked and (m.name, m.outbox)
            if not (has == (each.name, each.outbox) or each.name in young or each in self._refused):
                self._admit(each, block)

    def _revoke(self, key: str, name: str) -> None:
        if not self._dry_run:
            # The name comes first: without it, this would pass for the founder's own revocation.
            swarm.admit(self._store, key, key=self._key, name=name + _LEFT)
            swarm.revoke(self._store, key, key=self._key)
        self._refused.clear()
        self._say("Revoked", "revoke", f"{name}, whose hotkey or commitment is gone")

    def _admit(self, each: Commitment, block: int) -> None:
        try:
            if not self._dry_run:
                swarm.admit(
                    self._store, each.key, key=self._key, name=each.name, outbox=each.outbox
                )
        except UserError as error:
            self._refused[each] = block
            _log.warning(f"UID {each.uid} is not admitted. {error}")
        else:
            self._say("Admitted", "admit", f"UID {each.uid} as {each.name}, at {each.outbox}")

    def pay(self) -> int:
        """Sets the weights if they are due, and otherwise gives the blocks until they are."""
        wait, block = self._subnet.blocks_until_weights(), self._subnet.client.block
        # Reading the ratings takes up to a thousand requests, so a failure is not repeated at once.
        if (wait := max(wait, self._tried_weights + _RETRY - block)) and not self._dry_run:
            return wait
        self._tried_weights = block
        active, ratings = swarm.ratings(self._store, PAID_ROUNDS), swarm.ratings(self._store)
        members = swarm.members(self._store)
        # After the ratings, which take time: a UID may pass to another hotkey at any block.
        commitments = self._one_for_each_key(self._subnet.commitments()[1], members)
        rated = active.keys() & ratings.keys() & commitments.keys()  # Rounds end between reads.
        paid = (key for key in sorted(rated) if not members[key].revoked)
        weights = shares({commitments[key].uid: ratings[key].value for key in paid})
        if not weights:
            _log.info("No weights are set, as no member of the subnet has a rating above 0 yet.")
            return 0
        if not wait:
            self._subnet.set_weights(weights, dry_run=self._dry_run)
        listed = ", ".join(f"UID {uid} {share:.1%}" for uid, share in sorted(weights.items()))
        self._say("Set", "set", f"weights: {listed}")
        return wait
