"""What a run of an earlier release trained on and held out, of which it kept no list."""

import contextlib
import dataclasses
import logging
from pathlib import Path

from sparseloco_jax import settings
from sparseloco_jax.data import DataConfig, load_tokenizer
from sparseloco_jax.data.usage import Usage
from sparseloco_jax.errors import UserError
from sparseloco_jax.hub import read_json
from sparseloco_jax.legacy import corpora, runs

_log = logging.getLogger(__name__)


def of_run(source: str | None, elsewhere: tuple[str, ...], seen: tuple[str, ...] = ()) -> Usage:
    """With its parents'. Its data is opened, where it was or `elsewhere`. Empty if it is no run."""
    out, parents = Path(source or "").expanduser(), Usage()
    if not source or source in seen or not (out / "run.json").is_file():
        return parents
    if (listed := out / "usage.json").is_file():
        return Usage.from_stored(read_json(listed).get("files"), listed)
    with contextlib.suppress(UserError, LookupError, TypeError):  # A parent's may be damaged.
        stored = runs.identity(read_json(out / "run.json"))
        values, own = stored["config"], load_tokenizer(out / "tokenizer")
        parents = of_run(values.get("branch") or values.get("init"), elsewhere, (*seen, source))
        then = settings.updated(DataConfig(), values["data"])
        for paths in dict.fromkeys([then.path, elsewhere or then.path]):
            with contextlib.suppress(UserError):
                config = dataclasses.replace(then, path=paths)
                corpus = corpora.reopened(config, stored["corpus"], stored["notes"], own)
                if corpus.fingerprint == stored["corpus"]:
                    return parents | corpus.usage
    _log.warning(
        f"{out} has no usage.json, and its data cannot be read as it was. So nothing tells what it "
        "trained on, and some of that may be validated on."
    )
    return parents
