"""Which stretches of which files a run trains on, and which it holds out.

A file is known by its tokens, so that it stays the same file through a link, in a bucket or in
prepared shards. Its beginning finds it once it has grown, and its place tells that it has changed.
"""

import collections
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sparseloco_jax.data import spans
from sparseloco_jax.data.spans import Spans
from sparseloco_jax.data.tokens import Tokens
from sparseloco_jax.errors import UserError

_SAMPLE = 256
_ENDING = 4
"""So many tokens at a file's end may change when text is added to it."""
_HEAD, _ALIKE = 32, 32
"""Of the files whose first `_HEAD` tokens are equal, the `_ALIKE` longest are found by them."""


class Origin(NamedTuple):
    """The file that some tokens are from."""

    digest: str
    """HEAD.SAMPLES, each of some of its tokens. Empty for a file that has not been read."""
    place: str
    """A digest of its path or URL. Empty if that is not known."""
    tokens: int

    @property
    def head(self) -> str:
        return self.digest.partition(".")[0]


def place_digest(place: str) -> str:
    return hashlib.sha256(place.encode(errors="surrogateescape")).hexdigest()[:16]


def _digest(tokens: Tokens, start: int, count: int) -> str:
    digest, stop = hashlib.sha256(b"%d" % count), start + count - min(_ENDING, count // 2)
    for at in sorted({start, (start + stop) // 2, max(stop - _SAMPLE, start)}):
        digest.update(tokens[at : min(at + _SAMPLE, stop)].astype("<i4").data)
    head = hashlib.sha256(tokens[start : min(start + _HEAD, stop)].astype("<i4").data)
    return f"{head.hexdigest()[:8]}.{digest.hexdigest()[:16]}"


def origins(tokens: Tokens, places: Sequence[str], counts: Sequence[int]) -> list[Origin]:
    """Of files whose tokens follow one another. Two that have equal tokens are still two."""
    found, seen = [], collections.Counter[str]()
    for place, count, start in zip(
        places, counts, itertools.accumulate(counts, initial=0), strict=False
    ):
        digest = _digest(tokens, start, count)
        found.append(Origin(digest + f"-{seen[digest]}" * bool(seen[digest]), place, count))
        seen[digest] += 1
    return found


class Use(NamedTuple):
    """Positions among a file's tokens."""

    trained: Spans = ()
    held: Spans = ()


def _together(uses: Sequence[Use]) -> Use:
    return Use(*itertools.starmap(spans.union, zip(*uses, strict=True)))


def _located(files: Sequence[Origin]) -> Iterator[tuple[Origin, int]]:
    starts = itertools.accumulate((file.tokens for file in files), initial=0)
    return ((file, start) for file, start in zip(files, starts, strict=False) if file.tokens)


class Usage:
    """The use of each file by a run and the runs that it descends from."""

    def __init__(self, uses: Iterable[tuple[Origin, Use]] = ()) -> None:
        self.uses: dict[Origin, Use] = {}
        self._named: dict[str, list[Origin]] = collections.defaultdict(list)
        for file, use in uses:
            if file in self.uses:
                use = _together([self.uses[file], use])
            else:
                for name in filter(None, (file.digest, file.place)):
                    self._named[name].append(file)
            self.uses[file] = use

    @classmethod
    def of(cls, files: Sequence[Origin], use: Use) -> "Usage":
        """From positions among the tokens of all `files`."""
        return cls(
            (file, Use(*(spans.within(x, start, start + file.tokens) for x in use)))
            for file, start in _located(files)
        )

    def __or__(self, other: "Usage") -> "Usage":
        return Usage([*self.uses.items(), *other.uses.items()])

    def among(self, tokens: Tokens, files: Sequence[Origin]) -> Use:
        """As positions among `tokens`, which are those of `files`."""
        uses = [Use()]
        for file, start in _located(files) if self.uses else ():
            use = self._of_file(file, tokens, start)
            uses.append(Use(*(spans.moved(spans.within(x, 0, file.tokens), start) for x in use)))
        return _together(uses)

    @functools.cached_property
    def _by_head(self) -> dict[str, list[Origin]]:
        found = collections.defaultdict(list)
        for file in sorted(self.uses, key=lambda file: -file.tokens):
            found[file.head].append(file)
        return found

    def _of_file(self, file: Origin, tokens: Tokens, start: int) -> Use:
        def has_grown_from(old: Origin) -> bool:
            shorter = old.digest and old.tokens <= file.tokens
            return bool(shorter) and old.digest.startswith(_digest(tokens, start, old.tokens))

        there = self._named.get(file.place, [])
        same = self._named.get(file.digest, [])
        # An export and a swarm hold no places, and a file may have been moved.
        alike = [] if same else self._by_head.get(file.head, [])[:_ALIKE]
        if known := same + [
            old for old in there + alike if old not in same and has_grown_from(old)
        ]:
            # A streamed file is held out by its place alone.
            whole = [Use(held=self.uses[old].held) for old in there if not old.digest]
            return _together([*(self.uses[old] for old in known), *whole])
        # Nothing tells where in a changed file the text now is that was trained on.
        if any(self.uses[old].trained for old in there):
            return Use(trained=spans.EVERYTHING)
        return _together([Use(), *(self.uses[old] for old in there)])

    def without_places(self) -> "Usage":
        """For another machine, where the same path is another file."""
        items = self.uses.items()
        return Usage((file._replace(place="") if file.digest else file, use) for file, use in items)

    def stored(self) -> list[Any]:
        return [[*file, *([*map(list, x)] for x in use)] for file, use in self.uses.items()]

    @classmethod
    def from_stored(cls, rows: Any, place: object) -> "Usage":
        def positions(pairs: Any) -> Spans:
            return spans.union((int(start), int(stop)) for start, stop in pairs)

        try:
            return cls(
                (Origin(str(digest), str(at), int(count)), Use(positions(trained), positions(held)))
                for digest, at, count, trained, held in rows
            )
        except (TypeError, ValueError, OverflowError):
            raise UserError(f"{place} has a damaged list of what is held out.") from None


@dataclasses.dataclass(frozen=True)
class Split:
    """Positions among the tokens of one corpus."""

    train: Spans
    validation: Spans
    held: Spans
    """Its validation tokens, and those of other corpora and earlier runs."""


def split(tokens: Tokens, usable: Spans, wanted: Spans, past: Use, held: Spans) -> Split:
    """Trains on nothing that is `held`, and validates on nothing that the `past` has trained on.

    Args:
      usable: what the corpus would train on if nothing were held out.
      wanted: what it would validate on if it were alone.
    """
    train = tokens.whole_documents(spans.minus(usable, held))
    if spans.minus(wanted, past.trained) == wanted:
        return Split(train, wanted, held)
    return Split(train, tokens.whole_documents(spans.minus(held, past.trained)), held)
