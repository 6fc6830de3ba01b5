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

from sparseloco_jax.data import order, spans
from sparseloco_jax.data.documents import Job, token_batches
from sparseloco_jax.data.files import places, size_of, stamps
from sparseloco_jax.data.passes import Dealer, Lane, Stretch
from sparseloco_jax.data.remote.cache import CachedTokens, DiskCache, remembered
from sparseloco_jax.data.remote.files import TRIES, RemoteFile
from sparseloco_jax.data.rows import Row, Rows, Shape
from sparseloco_jax.data.shards import VERSION, in_blocks
from sparseloco_jax.data.text import File
from sparseloco_jax.data.tokens import Tokens
from sparseloco_jax.data.usage import Origin, Usage, Use, origins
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

    def __init__(self, job: Job, cache: DiskCache) -> None:
        self._job, self._cache, self._lock = job, cache, threading.RLock()
        self._tokens: Tokens | None = None
        self._losses, self.size, self.sums = 0, sum(map(size_of, job.files)), b""
        self._file_tokens: list[int] = []

    def __str__(self) -> str:
        return f"{self._job.files[0]}{' with the files after it' * (len(self._job.files) > 1)}"

    @functools.cached_property
    def name(self) -> str:
        # The job's own digest asks what kind of records it has, which would fetch the files.
        facts = [
            VERSION,
            dataclasses.replace(self._job, files=[]).digest(),
            stamps(self._job.files),
        ]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def tokens(self) -> Tokens:
        with self._lock:
            if self._tokens is None:
                note = json.loads(self._cache.recall(self.name) or self._tokenize())
                self.sums = sums = bytes.fromhex(note["sums"])
                self._file_tokens = note["file_tokens"]
                dtype, starts = np.dtype(note["dtype"]), note["starts"]
                blocks = CachedTokens(self._cache, note["count"], dtype, lambda: sums, self._again)
                masked = starts is not None
                self._tokens = Tokens([blocks], masked, np.array(starts, int) if masked else None)
            return self._tokens

    def origins(self) -> list[Origin]:
        return origins(self.tokens(), places(self._job.files), self._file_tokens)

    def close(self) -> None:
        self._tokens, self._losses = None, 0

    def _tokenize(self) -> bytes:
        job, sums, starts, count = self._job, [], [], 0
        file_tokens: list[int] = []
        _log.info("Fetching and tokenizing %s.", self)

        def content() -> Iterator[bytes]:
            nonlocal count
            for batch in token_batches(job):
                starts.extend((batch.starts + count).tolist() * job.masked)
                count += len(batch.tokens)
                batch.count_into(file_tokens)
                yield batch.tokens.tobytes()

        for block in in_blocks(content()):
            sums.append(name := hashlib.sha256(block).hexdigest())
            self._cache.put(name, len(block), [block], self)
        for file in job.files:
            if isinstance(file, RemoteFile):
                file.forget()
        facts = {
            "count": count,
            "dtype": job.dtype.str,
            "sums": "".join(sums),
            "file_tokens": file_tokens,
        }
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
    """A corpus whose length nobody knows. One parcel, its sample, gives the validation tokens.

    That is the first of the data set's own validation files if `own_split`, or else the first.
    """

    def __init__(self, job: Job, cache: DiskCache, own_split: bool) -> None:
        def parcels(files: Sequence[File]) -> list[_Parcel]:
            jobs = (dataclasses.replace(job, files=f, held_out=0) for f in _in_parcels(files))
            return [_Parcel(one, cache) for one in jobs]

        train, own = job.files[: (cut := len(job.files) - job.held_out)], job.files[cut:]
        self._parcels, self._own_split = parcels(train), own_split
        first = parcels(own)[0] if own_split else self._parcels[0]
        self.sample, self.origins = first.tokens(), first.origins()
        self.about_tokens = len(self.sample) * sum(map(size_of, train)) // first.size
        facts = [[stamp[1:] for stamp in stamps(job.files)], job.text_field, job.special_tokens]
        self.digest = hashlib.sha256(json.dumps(facts).encode() + first.sums).hexdigest()
        uses = [Use(trained=spans.EVERYTHING)] * cut + [Use(held=spans.EVERYTHING)] * len(own)
        files = (Origin("", place, 0) for place in places(job.files))
        self.unread = Usage(zip(files, uses, strict=True))
        """The use of its files, as far as that is known without reading them."""
        self.keep_out(Usage(), ())

    def keep_out(self, held: Usage, of_sample: spans.Spans) -> None:
        """From now on it gives no row of what is `held`, in whichever parcel that turns up."""
        self._held = Usage(
            (file, Use(held=use.held)) for file, use in held.uses.items() if use.held
        )
        self._of_sample = of_sample
        self._key = hashlib.sha256(
            json.dumps([self._held.stored(), of_sample]).encode()
        ).hexdigest()

    def rows(self, number: int, shape: Shape) -> Rows:
        tokens = self._parcels[number].tokens()
        if len(tokens) and tokens.masked != self.sample.masked:
            raise UserError(
                f"{self._parcels[number]} and the first files are not both text or both "
                "conversations. Give each kind a path of its own, and mix them with --data.weights."
            )
        if number or self._own_split:
            held = self._held.among(tokens, self._parcels[number].origins()).held
        else:
            held = self._of_sample
        kept = tokens.whole_documents(spans.minus(((0, len(tokens)),), held))
        return Rows(tokens.only(kept), shape)

    def count(self, number: int, shape: Shape) -> int:
        """A parcel's rows. A note outside the cache spares a restart all that was read before."""

        def counted() -> str:
            with contextlib.closing(self._parcels[number]):
                return str(len(self.rows(number, shape)))

        facts = [self._parcels[number].name, shape.length, self._key]
        return int(remembered(facts, counted, b"[0-9]+"))

    def dealer(self, shape: Shape, seed: int) -> Dealer:
        at_least = int(_SURELY * self.about_tokens / shape.length)
        return Dealer(_OpenParcels(self, self._parcels, shape, seed).lanes, at_least)


class _OpenParcels:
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
            lanes.append(Lane(Stretch(_ParcelShare(self, n, place, sharers, epoch)) for n in owned))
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
class _ParcelShare:
    """One epoch of the rows of a parcel that fall to one of its `sharers`."""

    reader: _OpenParcels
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
