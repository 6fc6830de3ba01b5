"""The shared store: write-once objects, with retries. It carries out the protocol's requests."""

import contextlib
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from sparseloco_jax import buckets
from sparseloco_jax.buckets import StoreDown
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import actions, records
from sparseloco_jax.swarm.protocol.actions import Outbox, Steps
from sparseloco_jax.swarm.protocol.log import Log
from sparseloco_jax.swarm.store import public
from sparseloco_jax.swarm.store.clock import Clock

T = TypeVar("T")
Handlers = Mapping[type, Callable[..., Any]]
"""For each kind of action, a function of its fields."""


class Backend(Protocol):
    """Single attempts. Each may raise `StoreDown`."""

    def create(self, key: str, data: bytes) -> bool:
        """Writes the object unless it exists, and says whether it did."""

    def replace(self, key: str, data: bytes) -> None:
        """Writes over the object. Only for putting back what it held before it was damaged."""

    def get(self, key: str, limit: int) -> bytes | None:
        """The object, None if it is absent, or no bytes if it is larger than `limit`."""

    def keys(self, prefix: str) -> list[str]:
        """It is not asked of a backend whose `lists` is false."""

    def delete(self, key: str) -> None: ...


class Store:
    """A backend whose requests are repeated, with back-off, until their outcome is known."""

    log: Log
    """Once its swarm has been opened."""
    outbox: "Store | None" = None
    """This peer's own folder there, if it only reads this store."""

    def __init__(
        self,
        backend: Backend,
        clock: Clock | None = None,
        say: Callable[[str], None] = lambda _: None,
        patience: float = float("inf"),
    ) -> None:
        self.backend, self.clock, self.say = backend, clock or Clock(), say
        self.patience, self.may_delete, self._complained = patience, True, -float("inf")
        self.read_outbox, self._counted = public.read, dict[str, int]()
        self._handlers: Handlers = {
            actions.Hint: self.hint,
            actions.Post: self.post,
            actions.Collect: self.collect,
            actions.Get: self.get,
            actions.Keys: self.keys,
            actions.Create: self.create,
            actions.Mend: self.mend,
            actions.Discard: self.discard,
            actions.Now: self.clock.now,
            actions.Sleep: self.clock.sleep,
            actions.Say: self.say,
        }

    def run(self, steps: Steps[T], more: Handlers | None = None) -> T:
        """Carries out each action of a procedure, and gives its result."""
        handlers = {**self._handlers, **(more or {})}

        def carry_out(job: Any) -> Any:
            if isinstance(job, actions.Each):
                return self.clock.parallel(carry_out, job.jobs)
            if isinstance(job, actions.Background):
                return self.clock.background(lambda: self.run(job.job, more))
            return handlers[type(job)](*job) if isinstance(job, tuple) else self.run(job, more)

        resume: Callable[[Any], Any] = steps.send
        event: Any = None
        while True:
            try:
                action = resume(event)
            except StopIteration as end:
                return end.value
            try:
                resume, event = steps.send, carry_out(action)
            except Exception as error:
                resume, event = steps.throw, error

    def at(self, round: int) -> "Store":
        """The store that has this round's objects."""
        return self

    def insist(self, request: Callable[[], T]) -> T:
        clock = self.clock
        return buckets.insist(
            request, self.patience, self._failed, clock.now, clock.sleep, clock.jitter
        )

    def _failed(self, error: StoreDown, seconds: float) -> None:
        if seconds >= 1 and self.clock.now() - self._complained >= 30:
            self._complained = self.clock.now()
            self.say(f"The store does not answer, so this peer keeps trying: {error}")

    def create(self, key: str, data: bytes, limit: int | None = None) -> bytes:
        """Writes the object unless it exists. Returns what is stored, whoever wrote it."""
        tries, limit = itertools.count(), len(data) if limit is None else limit

        def request() -> bytes:
            # R2 and GCS take one write a second to a key, so those who lost must not queue up.
            if next(tries) and (stored := self.backend.get(key, limit)) is not None:
                return stored
            if self.backend.create(key, data):
                return data
            if (stored := self.backend.get(key, limit)) is None:
                raise StoreDown(f"Another write to {key} is in progress.")
            return stored

        return self.insist(request)

    def get(self, key: str, limit: int = records.LARGEST) -> bytes | None:
        return self.insist(lambda: self.backend.get(key, limit))

    def written(self, key: str) -> float | None:
        """When, by the store's clock, if its backend can tell. Only for showing a swarm."""
        return self.insist(lambda: getattr(self.backend, "written", lambda _: None)(key))

    def keys(self, prefix: str) -> list[str]:
        if not getattr(self.backend, "lists", True):
            return sorted(self._unlisted(prefix))
        return sorted(self.insist(lambda: self.backend.keys(prefix)))

    def _unlisted(self, folder: str) -> list[str]:
        """What a hint names, which its readers check; and what is numbered, by asking for it."""

        def numbered(stem: str, first: int, known: int = 0) -> list[str]:
            while self.get(f"{stem}{first + known}", 0) is not None:
                known += 1
            return [f"{stem}{first + n}" for n in range(known)]

        if folder in ("log", "copies/log"):
            found = numbered(f"{folder}/", 1, self._counted.get(folder, 0))
            self._counted[folder] = len(found)
            return found
        if not re.fullmatch(r"snapshots|rounds/\d+", folder):
            return []
        hinted = (self.get(f"{folder}/hint") or b"").decode("latin-1").split()
        if folder != "snapshots":
            return hinted + numbered(f"{folder}/manifest.", 0)
        # The hint may be old, or lost. Manifests are never pruned, and so lead to the newest.
        round = max(records.by_number(hinted, folder, "/index"), default=self.log.terms.start.round)
        while True:
            if (key := records.snapshot_key(round)) not in hinted and self.get(key, 0) is not None:
                hinted.append(key)
            every = self.log.history.period(round).settings.snapshot_every
            if self.get(records.manifest_key(round := round + every - round % every, 0), 0) is None:
                return hinted

    def hint(self, folder: str, keys: list[str]) -> None:
        with contextlib.suppress(UserError):  # A store of friends need not let one write over it.
            self.insist(lambda: self.backend.replace(f"{folder}/hint", "\n".join(keys).encode()))

    def post(self, name: str, data: bytes) -> None:
        outbox = self.outbox
        assert outbox
        outbox.insist(lambda: outbox.backend.replace(name, data))

    def collect(self, source: Outbox, name: str, limit: int) -> bytes | None:
        address, folder, seconds, private = source
        return self.read_outbox(address, f"{folder}/{name}", limit, seconds, private)

    def delete(self, key: str) -> None:
        self.insist(lambda: self.backend.delete(key))

    def discard(self, key: str) -> None:
        """Deletes an object, if the store lets this peer. One refusal ends the attempts."""
        try:
            if self.may_delete:
                self.delete(key)
        except UserError:
            self.may_delete = False

    def put_back(self, key: str, data: bytes) -> bool:
        """Makes the object hold `data`, which must be the only right content for that name.

        False if the store does not let this peer write over an object.
        """
        tries = itertools.count()

        def replace() -> None:
            if not next(tries) or self.backend.get(key, len(data)) != data:
                self.backend.replace(key, data)

        if self.create(key, data) != data:
            try:
                self.insist(replace)
            except UserError as error:
                self.say(f"{key} is damaged, and could not be put back. {error}")
                return False
            self.say(f"{key} was damaged, and has been put back.")
        return True

    def mend(self, key: str, data: bytes) -> bool:
        """`put_back` for another's object, whose name this peer may have no right to write."""
        try:
            return self.put_back(key, data)
        except UserError as error:
            self.say(f"{key} was left for the founder to write. {error}")
            return False

    def file(self, name: str) -> bytes:
        """One that the founder stored with the run."""
        key = records.file_key(hash := self.log.file_hashes[name])
        if records.sha256(data := self.get(key, records.LARGEST_PART) or b"") != hash:
            raise records.Damaged([key], f"It is the founder's {name}. Restore it from a backup.")
        return data
