"""Opening a bucket of version 1, be it as it was or upgraded.

Its peers' records have the fields of today's, under another signature. Its founder's lie in three
logs, which are read into one. An upgrade leaves all of that in place, and keeps run.json as
run.1.json. Today's objects of the rounds up to the upgrade's go by `N.2` in place of `N`.
"""

import contextlib
import functools
import json
import re
import shlex
from collections.abc import Callable
from typing import Any

import msgspec

from sparseloco_jax.errors import UserError, printable
from sparseloco_jax.legacy import runs
from sparseloco_jax.swarm.protocol import keys, log, records
from sparseloco_jax.swarm.protocol.actions import Each, Get, Keys, Steps
from sparseloco_jax.swarm.protocol.log import COPIES, NEWER, RUN, Log
from sparseloco_jax.swarm.protocol.records import (
    Agreement,
    Amendment,
    Damaged,
    Invalid,
    Member,
    Members,
    R,
    Rollback,
    Signed,
    SignedOffer,
    Terms,
)
from sparseloco_jax.swarm.protocol.settings import RULES, Settings
from sparseloco_jax.swarm.store.store import Backend, Store

KEPT = "run.1.json"
STOP = {"format": 2}
"""The settings of the amendment that ends version 1. Its peers stop at a rule they do not know."""
_NUMBERED = re.compile(r"(rounds|parts|snapshots)/([0-9]+)(\.2)?(/.*)?")


def _message(kind: str, body: bytes) -> bytes:
    return f"sparseloco 1 {kind}\n".encode() + body


def sign(kind: str, values: dict[str, Any], key: keys.Key) -> bytes:
    body = msgspec.json.encode(values, order="sorted")
    signed = Signed(1, key.public, key.sign(_message(kind, body)), msgspec.Raw(body))
    return msgspec.json.encode(signed)


def _verified(data: bytes, kind: str) -> Signed:
    signed = records.parse(data, Signed)
    if signed.format != 1:
        raise Invalid("another version of the protocol")
    if not keys.verifies(signed.signer, _message(kind, bytes(signed.body)), signed.signature):
        raise Invalid("bad signature")
    return signed


def _settings(values: dict[str, Any]) -> Settings:
    if values.keys() - RULES:
        raise UserError(NEWER)
    return Settings(**dict[str, Any](score=False, milestone_every=0) | values)


def _config(values: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(trainer := values.get("trainer"), dict):
        return values
    notes = values.get("notes", runs.data_notes(trainer))
    return values | {"trainer": runs.settings(trainer), "notes": notes}


def _terms(data: bytes) -> tuple[Terms, bool]:
    """And whether its anchor is in cells."""
    records.check_nesting(data)
    signed = _verified(data, "Run")
    old = json.loads(bytes(signed.body))
    same = {name: old[name] for name in ("id", "over", "rounds", "round_tokens", "model")}
    terms = Terms(
        **same,
        founder=signed.signer,
        settings=_settings(old["settings"]),
        cells=1,
        portions=(),
        config=_config(old["config"]),
        start=Agreement(0, old["state"], old["id"], 0, {}, 0),
        fragments=old.get("fragments", 1),
    )
    return terms, "layout" in old


class EarlierLog(Log):
    """It is only ever read."""

    def __init__(self, data: bytes) -> None:
        try:
            terms, self.in_cells = _terms(data)
        except Invalid as error:
            advice = "Restore it from a backup."
            raise UserError(f"The swarm's {RUN} is damaged or altered: {error}. {advice}") from None
        super().__init__(terms, writes=False)
        self.held[RUN], self.signs_presences, self.founded_by = data, False, None
        self.stop: tuple[Amendment, bytes] | None = None
        """The amendment at which an upgrade has ended this version, as one that ends the swarm."""
        self._bounds: list[dict[str, Any]] = []
        """Each hand-over, with the last version and amendment of the founder before it."""
        self._heads = dict.fromkeys(("founders", "amendments"), (0, terms.id))

    @property
    def founders(self) -> list[str]:
        return [self.terms.founder, *(handover["key"] for handover in self._bounds)]

    @property
    def next_key(self) -> str:
        return f"members/{self.members.version + 1}"

    @property
    def names(self) -> list[str]:
        copied = [key for key in self.held if key != RUN and self.signs_presences]
        return [*self.held, *(COPIES + key for key in copied)]

    def open(self, data: bytes, kind: type[R]) -> tuple[R, str]:
        signed = _verified(data, kind.__name__)
        return records.parse(signed.body, kind), signed.signer

    def verifies(self, signed: SignedOffer) -> bool:
        offer = signed.offer
        return keys.verifies(offer.peer, _message("Offer", offer.data), signed.signature)

    def proves_decided(self, followed: bool, hints: int, unreadable: bool) -> bool:
        """The peers of ed5219e signed no presences, so their last round has no proof."""
        likely = unreadable or hints >= self.terms.settings.quorum
        return followed or (likely and not self.signs_presences)

    def signer(self, folder: str, number: int) -> str:
        passed = [h["key"] for h in self._bounds if folder == "founders" or h[folder] < number]
        return passed[-1] if passed else self.terms.founder

    def refresh(self, *, copies: bool = False) -> Steps[None]:
        folders = "founders", "members", "amendments"
        for folder, kind in zip(folders, ("Handover", "Members", "Amendment"), strict=True):
            places = folder, COPIES + folder
            names = zip((yield Each(list(map(Keys, places)))), places, strict=True)
            listed, copied = (set(records.by_number(*pair, "")) for pair in names)
            self.signs_presences |= folder == "members" and 1 in copied
            for number in sorted(listed | copied):
                if f"{folder}/{number}" not in self.held:
                    needed = number in copied or (folder == "members" and not self.signs_presences)
                    newest = folder != "members" or number == max(listed | copied)
                    yield from self._read_old(folder, kind, number, needed and newest)

    def _read_old(self, folder: str, kind: str, number: int, needed: bool) -> Steps[None]:
        key, signer, remains = f"{folder}/{number}", self.signer(folder, number), False
        start = b'{"format":1,"signer":"%b"' % signer.encode()
        for name in key, COPIES + key:
            if (data := (yield Get(name))) is None:
                continue
            try:
                if (signed := _verified(data, kind)).signer == signer:
                    return self._take_old(folder, number, signed, data)
            except Invalid:
                remains |= signer.encode() in data or start.startswith(data.strip(b"\0"))
        if remains and needed:
            raise Damaged([key], "The founder wrote it. Restore it from a backup.")
        return None

    def _take_old(self, folder: str, number: int, signed: Signed, data: bytes) -> None:
        old, hash = json.loads(bytes(signed.body)), records.sha256(bytes(signed.body))
        if (old["run"], old.get("version", old.get("number"))) != (self.terms.id, number):
            return
        if folder == "members":
            self.versions[number] = Members(
                number, msgspec.convert(old["table"], dict[str, Member])
            )
            self.founded_by = old.get("founded_by")
        elif old["previous"] != self._heads[folder][1]:
            if old["previous"] not in self._signed and old["previous"] != self.terms.id:
                raise Damaged([f"{folder}/{self._heads[folder][0] + 1}"])
            return
        elif folder == "founders":
            self._bounds.append(old)
        else:
            if ends := old["settings"] == STOP:
                at, history = old["round"], self.history
                period = history.period(at)._replace(start=at, progress=history.progress(at))
                old |= period._replace(rounds=at)._asdict()
            else:
                old |= {"settings": _settings(old["settings"]), "config": _config(old["config"])}
            new = Amendment(**old | {"rollback": old["rollback"] and Rollback(**old["rollback"])})
            vars(new)["hash"], self._amendments[number] = hash, new
            self.stop = (new, data) if ends else None
        self._heads[folder], self._signed[hash] = (number, hash), data
        self.held[f"{folder}/{number}"] = data

    def is_amendment(self, data: bytes, round: int, attempt: int) -> Steps[bool]:
        with contextlib.suppress(Invalid):
            if not self.history.took(round, attempt) and (signed := _verified(data, "Amendment")):
                yield from self.refresh()
                old = json.loads(bytes(signed.body)) if signed.signer == self.founder else {}
                if (old.get("round"), old.get("attempt")) == (round, attempt):
                    self._take_old("amendments", old["number"], signed, data)
        return self.history.took(round, attempt)

    @property
    def last_amendment(self) -> tuple[int, str]:
        return self._heads["amendments"]


class _Renamed:
    """A backend whose objects go by other names. Those that `outward` gives no name are hidden."""

    def __init__(
        self, backend: Backend, inward: Callable[[str], str], outward: Callable[[str], str | None]
    ) -> None:
        self._backend, self._inward, self._outward = backend, inward, outward
        self.lists = getattr(backend, "lists", True)

    def create(self, key: str, data: bytes) -> bool:
        return self._backend.create(self._inward(key), data)

    def replace(self, key: str, data: bytes) -> None:
        self._backend.replace(self._inward(key), data)

    def get(self, key: str, limit: int) -> bytes | None:
        found = self._backend.get(self._inward(key), limit)
        # An upgrade does not copy the parts that stay as they are, and their names are hashes.
        shared = self._inward(key) != key and re.fullmatch(r"snapshots/\d+/[0-9a-f]{64}", key)
        return self._backend.get(key, limit) if found is None and shared else found

    def written(self, key: str) -> float | None:
        return getattr(self._backend, "written", lambda _: None)(self._inward(key))

    def keys(self, prefix: str) -> list[str]:
        return list(filter(None, map(self._outward, self._backend.keys(self._inward(prefix)))))

    def delete(self, key: str) -> None:
        self._backend.delete(self._inward(key))


class Upgraded(Store):
    """Today's objects of a swarm whose rounds before `start` are of version 1."""

    def __init__(self, store: Store, start: int) -> None:
        def inward(key: str) -> str:
            name = _NUMBERED.fullmatch(key)
            return (
                f"{name[1]}/{name[2]}.2{name[4] or ''}" if name and int(name[2]) <= start else key
            )

        def outward(key: str) -> str | None:
            if not (name := _NUMBERED.fullmatch(key)) or int(name[2]) > start:
                return key
            return f"{name[1]}/{name[2]}{name[4] or ''}" if name[3] else None

        backend = _Renamed(store.backend, inward, outward)
        super().__init__(backend, store.clock, store.say, store.patience)
        self._plain, self._start = store.backend, start

    def at(self, round: int) -> Store:
        return self.earlier if round < self._start else self

    @functools.cached_property
    def earlier(self) -> Store:
        def outward(key: str) -> str | None:
            name = _NUMBERED.fullmatch(key)
            return None if name and (name[3] or int(name[2]) > self._start) else key

        backend = _Renamed(self._plain, lambda key: KEPT if key == RUN else key, outward)
        store = Store(backend, self.clock, self.say, self.patience)
        if records.sha256(data := store.get(RUN) or b"") != self.log.terms.continues:
            raise Damaged(
                [KEPT], "The rounds before the upgrade need it. Restore it from a backup."
            )
        return _with_earlier_log(store, data)


def _with_earlier_log(store: Store, data: bytes) -> Store:
    store.log = EarlierLog(data)
    store.run(store.log.refresh())
    if not store.log.members.version:
        raise Damaged(["members/1"])
    return store


def opened(store: Store, url: str, *, writes: bool) -> Store:
    """With its log, of whichever version. Version 1 cannot be written to."""
    data, today = store.get(RUN) or b"", None
    version = records.format_of(data)
    if version == 1 or (version != records.FORMAT and store.keys("members")):
        # A peer of version 1 that is still running may have put its own run.json back.
        with contextlib.suppress(UserError):
            today = store.run(log.read(writes=False)).terms
        if today is None and not data:
            raise Damaged([RUN])
        is_old = today is None or _is_run(data)
        earlier = _with_earlier_log(store, data).log if is_old else None
        if earlier and not (
            today and (today.continues, today.founder) == (records.sha256(data), earlier.founder)
        ):
            if writes:
                require_upgraded(store, url)
            return store
    found = store.run(log.read(writes=writes))
    store = Upgraded(store, found.terms.start.round) if found.terms.continues else store
    store.log = found
    return store


def require_upgraded(store: Store, url: str) -> None:
    if isinstance(store.log, EarlierLog):
        command = f"sparseloco swarm upgrade {printable(shlex.quote(url))}"
        if "trainer" not in store.log.terms.config:
            command = "sparseloco_jax.swarm.upgrade(store, params, key=, compressor=, outer=)"
        raise UserError(
            f"An earlier release founded this swarm. Its founder must run:\n  {command}"
        )


def _is_run(data: bytes) -> bool:
    with contextlib.suppress(Invalid):
        return bool(_verified(data, "Run"))
    return False


def stands_behind(store: Store, key: str) -> bool:
    """Whether a key has signed for the run. In version 1, anyone could hand one over to any key."""
    if isinstance(store, Upgraded) and key not in store.log.founders:
        # Whoever upgraded it must have been its founder.
        return store.earlier.log.founder == store.log.terms.founder and stands_behind(
            store.earlier, key
        )
    if not isinstance(old := store.log, EarlierLog):
        return key in old.founders
    accepted = old.founded_by == old.terms.founder
    return key in [old.terms.founder, *[old.signer("members", old.members.version)] * accepted]
