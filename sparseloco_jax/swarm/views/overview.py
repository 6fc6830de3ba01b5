"""All that the page shows, as JSON data."""

import base64
import time
import zlib
from typing import Any

from sparseloco_jax.errors import printable
from sparseloco_jax.swarm.protocol import amending
from sparseloco_jax.swarm.protocol.ratings import Rating
from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.swarm.views import commands, standings, status
from sparseloco_jax.swarm.views.activity import Activity
from sparseloco_jax.swarm.views.claims import Claims, thinned
from sparseloco_jax.swarm.views.timeline import Mark, Timeline

RECENT = 50
"""The rounds that are read before anything is shown."""
_STEP = 128
_FIRST_POINTS = 32
_MOST_EXCLUSIONS = 300


class Overview:
    """It starts with the last rounds and a coarse curve. `read_more` fills in every round."""

    def __init__(self, store: Store, url: str) -> None:
        self._store, self._url, self._read_at = store, url, time.time()
        self._timeline = timeline = Timeline(store)
        timeline.read_last(RECENT)
        self._claims = Claims(timeline)
        self._activity = Activity(timeline, self._claims)
        self._coarse = thinned(range(1, timeline.round + 1), _FIRST_POINTS)
        self._coarse += self._claims.validated(_FIRST_POINTS // 2)
        self._dense = max(timeline.round - RECENT, 0)
        """The curve has every round after this one."""
        self._digested: object = None
        self._digest: dict[str, Any] = {}
        self._rated: tuple[object, dict[str, Rating]] = None, {}

    def refresh(self) -> None:
        started = time.time()
        self._timeline.refresh()
        self._claims.refresh()
        self._read_at = started

    @property
    def whole(self) -> bool:
        return not self._dense

    def read_more(self) -> None:
        first = max(self._dense - _STEP, 0)
        self._timeline.read_last(self._timeline.round - first)
        self._claims.points(range(first + 1, self._dense + 1))
        self._claims.forget()
        self._dense = first

    def data(self) -> dict[str, Any]:
        timeline = self._timeline
        found = status.summary(timeline, self._claims, self._activity.now(), RECENT)
        # These take the longest, and change only with the rounds.
        state = timeline.round, len(timeline.rounds), self._store.log.members.version
        if state != self._digested:
            self._digest = {"marks": self._marks(), **self._exclusions()}
            self._digested = state
        if (window := (timeline.round, len(timeline.last(standings.ROUNDS)))) != self._rated[0]:
            self._rated = window, standings.rated(timeline)
        for peer in found["peers"]:
            rating = self._rated[1].get(peer["key"])
            peer |= {"rating": rating and rating.value, "scored": rating.scored if rating else 0}
            peer["column"] = timeline.columns.get(peer["key"])
        return found | self._digest | {
            "store": printable(self._url),
            "commands": commands.for_joining(self._store.log, self._url),
            "read_at": self._read_at,
            "rounds_read": None if self.whole else timeline.round - self._dense,
            "unreadable": sorted(timeline.unreadable)[-100:],
            "curve": self._curve(),
            "events": self._events(),
        }  # fmt: skip

    def _curve(self) -> dict[str, list[Any]]:
        """As columns. A point with no loss is a round for which nobody reported one."""
        tokens, dense = self._timeline.tokens(), range(self._dense + 1, self._timeline.round + 1)
        points = self._claims.points([*self._coarse, *dense])

        def column(name: str, digits: int) -> list[float | None]:
            return [round(p[name], digits) if name in p else None for p in points.values()]

        return {
            "round": list(points),
            "tokens": [tokens.get(round, point.get("tokens")) for round, point in points.items()],
            "time": column("time", 2),
            "train_loss": column("train_loss", 6),
            "val_loss": column("val_loss", 6),
        }

    def _events(self) -> list[dict[str, Any]]:
        history = self._store.log.history
        return [
            {
                "round": a.start,
                "back_to": a.rollback.round if a.rollback else None,
                "changes": amending.describe(history, a),
            }
            for a in history.amendments
        ]

    def _marks(self) -> dict[str, Any]:
        """A byte for each round and column, deflated."""
        timeline, width = self._timeline, len(self._timeline.columns)
        unknown = bytes([Mark.UNKNOWN]) * width
        rows = (
            timeline.rounds[n].marks.ljust(width, b"\0") if n in timeline.rounds else unknown
            for n in range(timeline.round)
        )
        return {
            "width": width,
            "bytes": base64.b64encode(zlib.compress(b"".join(rows), 1)).decode(),
        }

    def _exclusions(self) -> dict[str, Any]:
        """One entry for each peer and kind of reason, the most recent first."""
        groups: dict[tuple[str | None, str], dict[str, Any]] = {}
        for round in sorted(self._timeline.rounds, reverse=True):
            for peer, reason in self._timeline.rounds[round].exclusions:
                if (kind := (peer, reason.partition(":")[0])) not in groups:
                    name = peer and self._store.log.members.name(peer)
                    groups[kind] = {"key": peer, "peer": name, "reason": reason}
                    groups[kind] |= {"last": round, "count": 0}
                groups[kind]["count"] += 1
                groups[kind]["first"] = round
        # Lateness is common, and must not crowd out what a founder has to act on.
        ordered = sorted(groups.values(), key=lambda group: group["reason"] == "late")
        return {"exclusions": ordered[:_MOST_EXCLUSIONS], "all_exclusions": len(ordered)}
