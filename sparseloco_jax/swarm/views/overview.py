"""All that the page shows, as JSON data."""

import base64
import time
import zlib
from typing import Any

from sparseloco_jax.swarm.protocol import amending
from sparseloco_jax.swarm.protocol.ratings import Rating
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.views import standings, status
from sparseloco_jax.swarm.views.chronicle import Chronicle, Mark
from sparseloco_jax.swarm.views.claims import Claims, thinned

RECENT = 50
"""The rounds that are read before anything is shown."""
_STEP = 1000
_FIRST_POINTS, _POINTS = 64, 512
_MOST_EXCLUSIONS = 300


class Overview:
    """It starts with the last rounds and a coarse curve. `read_more` fills in the rest."""

    def __init__(self, charter: Charter) -> None:
        self._charter, self._points = charter, _FIRST_POINTS
        self._chronicle, self._claims = Chronicle(charter), Claims(charter)
        self._chronicle.read_last(RECENT)
        self._claims.refresh(self._chronicle.round)
        self._digested: object = None
        self._digest: dict[str, Any] = {}
        self._rated: tuple[object, dict[str, Rating]] = None, {}

    def refresh(self) -> None:
        self._chronicle.refresh()
        self._claims.refresh(self._chronicle.round)

    @property
    def whole(self) -> bool:
        return self._chronicle.whole and self._points >= min(_POINTS, self._chronicle.round)

    def read_more(self) -> None:
        if self._chronicle.whole:
            self._points = _POINTS
        self._chronicle.read_back(_STEP)

    def data(self) -> dict[str, Any]:
        chronicle = self._chronicle
        found = status.summary(chronicle, self._claims, RECENT)
        # These take the longest, and change only with the rounds.
        state = chronicle.round, len(chronicle.rounds), self._charter.members.version
        if state != self._digested:
            self._digest = {"marks": self._marks(found["peers"]), **self._exclusions()}
            self._digested = state
        if (window := (chronicle.round, len(chronicle.last(standings.ROUNDS)))) != self._rated[0]:
            self._rated = window, standings.rated(chronicle)
        for peer in found["peers"]:
            rating = self._rated[1].get(peer["key"])
            peer["rating"] = rating and rating.value
        tokens = chronicle.tokens()
        return found | self._digest | {
            "read_at": time.time(),
            "rounds_read": None if chronicle.whole else len(chronicle.rounds),
            "unreadable": sorted(chronicle.unreadable)[-100:],
            "curve": self._curve(tokens),
            "events": self._events(),
        }  # fmt: skip

    def _curve(self, tokens: dict[int, int]) -> list[dict[str, Any]]:
        """A point with no loss is a round for which nobody reported one."""
        history, now = self._charter.history, self._chronicle.round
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
        history = self._charter.history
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
        chronicle, width = self._chronicle, len(self._chronicle.columns)
        unknown = bytes([Mark.UNKNOWN]) * width
        rows = (
            chronicle.rounds[n].marks.ljust(width, b"\0") if n in chronicle.rounds else unknown
            for n in range(chronicle.round)
        )
        return {
            "columns": [chronicle.columns.get(peer["key"]) for peer in peers],
            "width": width,
            "bytes": base64.b64encode(zlib.compress(b"".join(rows), 1)).decode(),
        }

    def _exclusions(self) -> dict[str, Any]:
        """One entry for each peer and kind of reason, the most recent first."""
        groups: dict[tuple[str | None, str], dict[str, Any]] = {}
        for round in sorted(self._chronicle.rounds, reverse=True):
            for peer, reason in self._chronicle.rounds[round].exclusions:
                if (kind := (peer, reason.partition(":")[0])) not in groups:
                    name = peer and self._charter.members.name(peer)
                    groups[kind] = {"peer": name, "reason": reason, "last": round, "count": 0}
                groups[kind]["count"] += 1
                groups[kind]["first"] = round
        # Lateness is common, and must not crowd out what a founder has to act on.
        ordered = sorted(groups.values(), key=lambda group: group["reason"] == "late")
        return {"exclusions": ordered[:_MOST_EXCLUSIONS], "all_exclusions": len(ordered)}
