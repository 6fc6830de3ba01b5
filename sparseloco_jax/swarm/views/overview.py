"""All that the page shows, as JSON data."""

import base64
import time
import zlib
from typing import Any

from sparseloco_jax.swarm.protocol import amending
from sparseloco_jax.swarm.protocol.ratings import Rating
from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.swarm.views import standings, status
from sparseloco_jax.swarm.views.claims import Claims, thinned
from sparseloco_jax.swarm.views.timeline import Mark, Timeline

RECENT = 50
"""The rounds that are read before anything is shown."""
_STEP = 1000
_FIRST_POINTS, _POINTS = 64, 512
_MOST_EXCLUSIONS = 300


class Overview:
    """It starts with the last rounds and a coarse curve. `read_more` fills in the rest."""

    def __init__(self, store: Store) -> None:
        self._store, self._points = store, _FIRST_POINTS
        self._timeline, self._claims = Timeline(store), Claims(store)
        self._timeline.read_last(RECENT)
        self._claims.refresh(self._timeline.round)
        self._digested: object = None
        self._digest: dict[str, Any] = {}
        self._rated: tuple[object, dict[str, Rating]] = None, {}

    def refresh(self) -> None:
        self._timeline.refresh()
        self._claims.refresh(self._timeline.round)

    @property
    def whole(self) -> bool:
        return self._timeline.whole and self._points >= min(_POINTS, self._timeline.round)

    def read_more(self) -> None:
        if self._timeline.whole:
            self._points = _POINTS
        self._timeline.read_back(_STEP)

    def data(self) -> dict[str, Any]:
        timeline = self._timeline
        found = status.summary(timeline, self._claims, RECENT)
        # These take the longest, and change only with the rounds.
        state = timeline.round, len(timeline.rounds), self._store.log.members.version
        if state != self._digested:
            self._digest = {"marks": self._marks(found["peers"]), **self._exclusions()}
            self._digested = state
        if (window := (timeline.round, len(timeline.last(standings.ROUNDS)))) != self._rated[0]:
            self._rated = window, standings.rated(timeline)
        for peer in found["peers"]:
            rating = self._rated[1].get(peer["key"])
            peer["rating"] = rating and rating.value
        tokens = timeline.tokens()
        return found | self._digest | {
            "read_at": time.time(),
            "rounds_read": None if timeline.whole else len(timeline.rounds),
            "unreadable": sorted(timeline.unreadable)[-100:],
            "curve": self._curve(tokens),
            "events": self._events(),
        }  # fmt: skip

    def _curve(self, tokens: dict[int, int]) -> list[dict[str, Any]]:
        """A point with no loss is a round for which nobody reported one."""
        history, now = self._store.log.history, self._timeline.round
        rounds = thinned(range(1, now + 1), self._points) + self._claims.validated(
            self._points // 2
        )
        for a in history.amendments[-self._points // 2 :]:
            rounds += [a.round, a.start, a.start + 1]
        points = self._claims.points([*rounds, now - 1])
        return [
            {
                "round": round,
                "tokens": tokens.get(round, point.get("tokens")),
                **{name: point.get(name) for name in ("time", "train_loss", "val_loss")},
            }
            for round, point in points.items()
        ]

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

    def _marks(self, peers: list[dict[str, Any]]) -> dict[str, Any]:
        """A byte for each round and column, deflated."""
        timeline, width = self._timeline, len(self._timeline.columns)
        unknown = bytes([Mark.UNKNOWN]) * width
        rows = (
            timeline.rounds[n].marks.ljust(width, b"\0") if n in timeline.rounds else unknown
            for n in range(timeline.round)
        )
        return {
            "columns": [timeline.columns.get(peer["key"]) for peer in peers],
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
                    groups[kind] = {"peer": name, "reason": reason, "last": round, "count": 0}
                groups[kind]["count"] += 1
                groups[kind]["first"] = round
        # Lateness is common, and must not crowd out what a founder has to act on.
        ordered = sorted(groups.values(), key=lambda group: group["reason"] == "late")
        return {"exclusions": ordered[:_MOST_EXCLUSIONS], "all_exclusions": len(ordered)}
