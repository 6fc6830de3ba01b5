"""S3 policies that give each role no more rights than it needs."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from sparseloco_jax.errors import UserError

Role = Literal["peer", "pruner", "viewer", "public"]
_S3 = "arn:aws:s3:::"
_PEERS = "rounds/*", "parts/*", "snapshots/*", "leases/*", "reports/*"
_PRUNED = (
    *(
        f"rounds/*/{folder}/*"
        for folder in ("payloads", "present", "proposals", "wanted", "tickets")
    ),
    *("rounds/*/hint", "parts/*", "snapshots/*", "leases/*", "probes/*"),
)


def _data_patterns(url: str) -> list[str]:
    """The objects that a corpus's URL names, as a file, a folder or a pattern."""
    name = re.sub(r"\*\*/?", "*", url.partition("://")[2].rstrip("/")).replace("$", "${$}")
    if not re.fullmatch(r"[\w.-]+", name.partition("/")[0]):
        raise UserError(f"The corpus {url!r:.200} names no single bucket.")
    name = re.sub(r"\[[^/]+?\]", "*", name)
    return [f"{_S3}{name}/*", *[_S3 + name] * ("/" in name)]


def policy(url: str, role: Role, data: Iterable[str] = ()) -> dict[str, Any]:
    """For the user or role whose credentials it is attached to. It may read `data` on S3 too.

    That of the public is for the bucket itself: anyone may read the objects, and nobody list them.
    """
    # Other characters could be taken for wildcards or variables.
    if not (match := re.fullmatch(r"s3://([\w.-]+)((?:/[\w.=+@-]+)*)/?", url)):
        raise UserError(
            "A policy is for a store s3://BUCKET/PATH, with a path of letters, digits and . _ - /"
        )
    bucket, path = _S3 + match[1], match[2]
    corpora = [
        p for url in data if url.startswith(("s3://", "s3a://")) for p in _data_patterns(url)
    ]

    def allow(action: str, patterns: Iterable[str], more: Iterable[str] = ()) -> dict[str, Any]:
        resources = [f"{bucket}{path}/{pattern}" for pattern in patterns]
        return {"Effect": "Allow", "Action": [action], "Resource": [*resources, *more]}

    if role == "public":
        if corpora:
            raise UserError("The public's policy is for one bucket. Leave out --data.")
        return {
            "Version": "2012-10-17",
            "Statement": [allow("s3:GetObject", ["*"]) | {"Principal": "*"}],
        }
    # With a condition on the prefix, S3 would answer "forbidden" for an object that is missing.
    listed = [bucket, f"{bucket}{path}/*"]  # SeaweedFS checks a listing against its prefix.
    listed = list(dict.fromkeys([*listed, *(p.partition("/")[0] for p in corpora), *corpora]))
    statements = [{"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": listed}]
    statements.append(allow("s3:GetObject", ["*"], corpora))
    if role == "peer":
        statements.append(allow("s3:PutObject", _PEERS))
    if role == "pruner":
        statements.append(allow("s3:DeleteObject", _PRUNED))
    return {"Version": "2012-10-17", "Statement": statements}
