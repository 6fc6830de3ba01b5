"""Raw files elsewhere, which a replica fetches and tokenizes one parcel at a time."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.data import order
from sparseloco_jax.data.documents import Job, token_batches
from sparseloco_jax.data.files import size_of, stamps
from sparseloco_jax.data.passes import Dealer, Lane, Stretch
from sparseloco_jax.data.remote.cache import Blocks, Cache, cache_folder
from sparseloco_jax.data.remote.files import TRIES, RemoteFile
from sparseloco_jax.data.rows import Row, Rows, Shape
from sparseloco_jax.data.shards import in_blocks
from sparseloco_jax.data.text import File
from sparseloco_jax.data.tokens import Tokens
from sparseloco_jax.errors import UserError

PARCEL_BYTES = 2**25
"""Files that follow one another form a parcel once they reach this size."""
_SURELY = 0.75
"""The share of a corpus's estimated length that is read before its true length is asked for."""
_log = logging.getLogger(__name__)


def _in_parcels(files: Sequence[File]) -> Iterator[list[File]]:
    parcel, size = [], 0
    for file in files:
        parcel.append(file)
        if (size := size + size_of(file)) >= PARCEL_BYTES:
            yield parcel
            parcel, size = [], 0
    if parcel:
        yield parcel


class _Parcel:
    """Its tokens are in the cache, and are made again if they have been pushed out."""

    def __init__(self, job: Job, cache: Cache) -> None:
        self._job, self._cache, self._lock = job, cache, threading.RLock()
        self._tokens: Tokens | None = None
        self._losses, self.size, self.sums = 0, sum(map(size_of, job.files)), b""

    def __str__(self) -> str:
        return f"{self._job.files[0]}{' with the files after it' * (len(self._job.files) > 1)}"

    @functools.cached_property
    def name(self) -> str:
        return self._job.digest()

    def tokens(self) -> Tokens:
        with self._lock:
            if self._tokens is None:
                note = json.loads(self._cache.recall(self.name) or self._tokenize())
                self.sums = sums = bytes.fromhex(note["sums"])
                dtype, starts = np.dtype(note["dtype"]), note["starts"]
                blocks = Blocks(self._cache, note["count"], dtype, lambda: sums, self._again)
                masked = starts is not None
                self._tokens = Tokens([blocks], masked, np.array(starts, int) if masked else None)
            return self._tokens

    def close(self) -> None:
        self._tokens, self._losses = None, 0

    def _tokenize(self) -> bytes:
        job, sums, starts, count = self._job, [], [], 0
        _log.info("Fetching and tokenizing %s.", self)

        def content() -> Iterator[bytes]:
            nonlocal count
            for batch in token_batches(job):
                starts.extend((batch.starts + count).tolist() * job.masked)
                count += len(batch.tokens)
                yield batch.tokens.tobytes()

        for block in in_blocks(content()):
            sums.append(name := hashlib.sha256(block).hexdigest())
            self._cache.put(name, len(block), [block], self)
        for file in job.files:
            if isinstance(file, RemoteFile):
                file.forget()
        facts = {"count": count, "dtype": job.dtype.str, "sums": "".join(sums)}
        note = json.dumps(facts | {"starts": starts if job.masked else None}).encode()
        self._cache.note(self.name, note)
        return note

    def _again(self, number: int, name: str) -> bytes:
        with self._lock:
            while (block := self._cache.get(name)) is None or hashlib.sha256(
                block
            ).hexdigest() != name:
                if self._losses == TRIES:
                    raise self._cache.too_small(f"the tokens of {self}, and all else in use")
                self._losses += 1
                if json.loads(self._tokenize())["sums"] != self.sums.hex():
                    raise UserError(f"{self} gives other tokens than it did before.")
            return block


class Streamed:
    """A corpus whose length nobody knows. Its first parcel gives the validation tokens."""

    def __init__(self, job: Job, cache: Cache, validation_fraction: float | None) -> None:
        def parcels(files: Sequence[File]) -> list[_Parcel]:
            jobs = (dataclasses.replace(job, files=f, held_out=0) for f in _in_parcels(files))
            return [_Parcel(one, cache) for one in jobs]

        train = job.files[: len(job.files) - job.held_out]
        self._parcels, self._fraction = parcels(train), validation_fraction
        # With no fraction, the data set has validation files of its own.
        first = self._parcels[0] if validation_fraction else parcels(job.files[len(train) :])[0]
        self.sample = first.tokens()
        self.validation = self.sample.split(self._fraction)[1] if self._fraction else self.sample
        self.about_tokens = len(self.sample) * sum(map(size_of, train)) // first.size
        facts = [[stamp[1:] for stamp in stamps(job.files)], job.text_field, job.special_tokens]
        self.digest = hashlib.sha256(json.dumps(facts).encode() + first.sums).hexdigest()

    def rows(self, number: int, shape: Shape) -> Rows:
        tokens = self._parcels[number].tokens()
        if len(tokens) and tokens.masked != self.sample.masked:
            raise UserError(
                f"{self._parcels[number]} and the first files are not both text or both "
                "conversations. Give each kind a path of its own, and mix them with --data.weights."
            )
        return Rows(
            tokens.split(self._fraction)[0] if self._fraction and not number else tokens, shape
        )

    def count(self, number: int, shape: Shape) -> int:
        """A parcel's rows. A note outside the cache spares a restart all that was read before."""
        facts = [self._parcels[number].name, shape.length, not number and self._fraction]
        note = cache_folder() / "counts" / hashlib.sha256(json.dumps(facts).encode()).hexdigest()
        if note.is_file() and (known := note.read_bytes()).isdigit():
            return int(known)
        count = len(self.rows(number, shape))
        self._parcels[number].close()
        with contextlib.suppress(OSError):  # Without the note, a restart is only slower.
            note.parent.mkdir(exist_ok=True)
            write_atomically(note, b"%d" % count)
        return count

    def dealer(self, shape: Shape, seed: int) -> Dealer:
        at_least = int(_SURELY * self.about_tokens / shape.length)
        return Dealer(_Reader(self, self._parcels, shape, seed).lanes, at_least)


class _Reader:
    """The parcels that one replica has open."""

    def __init__(self, corpus: Streamed, parcels: list[_Parcel], shape: Shape, seed: int) -> None:
        self._corpus, self._parcels, self._shape, self._seed = corpus, parcels, shape, seed
        self.count = functools.cache(lambda number: corpus.count(number, shape))
        self._open: dict[int, Rows] = {}
        self._early: int | None = None
        self._lock = threading.Lock()

    def lanes(self, epoch: int, replicas: int) -> list[Lane]:
        """A replica owns every R-th parcel of one shuffle. If they are too few, some share one."""
        size, lanes = len(self._parcels), []
        for replica in range(replicas):
            place, sharers = replica // size, len(range(replica % size, replicas, size))
            owned = (
                order.shuffled(i, size, self._seed) for i in range(replica % size, size, replicas)
            )
            lanes.append(Lane(Stretch(_Owned(self, n, place, sharers, epoch)) for n in owned))
        return lanes

    def share(self, number: int, place: int, sharers: int) -> order.Share:
        seed = self._seed * len(self._parcels) + number
        return order.Share(self.count(number), 1, seed, place, sharers)

    def rows(self, number: int) -> Rows:
        with self._lock:
            if number not in self._open:
                if len(self._open) == 2:
                    del self._open[oldest := next(iter(self._open))]
                    self._parcels[oldest].close()
                self._open[number] = self._corpus.rows(number, self._shape)
            return self._open[number]

    def start_early(self, number: int) -> None:
        def run() -> None:
            # Whatever is wrong will be wrong again, and reported, when the parcel is needed.
            with contextlib.suppress(UserError, OSError, RuntimeError):
                self._parcels[number].tokens()[:1]

        if self._early != number:
            self._early = number
            threading.Thread(target=run, daemon=True).start()


@dataclasses.dataclass(frozen=True)
class _Owned:
    """One epoch of the rows of a parcel that fall to one of its `sharers`."""

    reader: _Reader
    number: int
    place: int
    sharers: int
    epoch: int

    def __len__(self) -> int:
        return len(self.reader.share(self.number, self.place, self.sharers))

    def __getitem__(self, index: int) -> Row:
        share = self.reader.share(self.number, self.place, self.sharers)
        return self.reader.rows(self.number)[share[self.epoch * len(share) + index]]

    def expect(self) -> None:
        self.reader.start_early(self.number)
