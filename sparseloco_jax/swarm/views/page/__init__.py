"""The swarm's page: one file that loads nothing, but for new data while it is served."""

import base64
import hashlib
import json
from importlib import resources
from typing import Any

from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.swarm.views.overview import Overview

_SCRIPTS = "text.js", "view.js", "curves.js", "grid.js", "peers.js", "page.js"


def _file(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def render(data: dict[str, Any], *, live: bool) -> str:
    library = f"/*\n{_file('uplot/LICENSE')}*/\n{_file('uplot/uPlot.iife.min.js')}"
    script = "\n".join(['"use strict";', library, *map(_file, _SCRIPTS)])
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    # With no "<", nothing in the data can end its element.
    embedded = json.dumps(data | {"live": live}).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="sparseloco report">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}{"; connect-src 'self'" * live}">
<title>Swarm</title>
<style>{_file("uplot/uPlot.min.css")}{_file("page.css")}</style>
{_file("body.html")}
<script id="data" type="application/json">{embedded}</script>
<script>{script}</script>
</html>
"""


def report(store: Store, url: str) -> str:
    """The page with all of the swarm's history, as it stands."""
    overview = Overview(store, url)
    while not overview.whole:
        overview.read_more()
    return render(overview.data(), live=False)
