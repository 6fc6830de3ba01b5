"""S3 policies that give each role no more rights than it needs."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from sparseloco_jax.errors import UserError

Role = Literal["peer", "pruner", "viewer"]
_PEERS = "rounds/*", "parts/*", "snapshots/*", "leases/*", "reports/*"
_PRUNED = (
    *(f"rounds/*/{folder}/*" for folder in ("payloads", "present", "wanted", "tickets")),
    *("parts/*", "snapshots/*", "leases/*", "probes/*"),
)


def policy(url: str, role: Role) -> dict[str, Any]:
    """For the user or role whose credentials it is attached to."""
    # Other characters could be taken for wildcards or variables.
    if not (match := re.fullmatch(r"s3://([\w.-]+)((?:/[\w.=+@-]+)*)/?", url)):
        raise UserError(
            "A policy is for a store s3://BUCKET/PATH, with a path of letters, digits and . _ - /"
        )
    bucket, path = f"arn:aws:s3:::{match[1]}", match[2]

    def allow(action: str, patterns: Iterable[str]) -> dict[str, Any]:
        resources = [f"{bucket}{path}/{pattern}" for pattern in patterns]
        return {"Effect": "Allow", "Action": [action], "Resource": resources}

    # With a condition on the prefix, S3 would answer "forbidden" for an object that is missing.
    listed = [bucket, f"{bucket}{path}/*"]  # SeaweedFS checks a listing against its prefix.
    statements = [{"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": listed}]
    statements.append(allow("s3:GetObject", ["*"]))
    if role == "peer":
        statements.append(allow("s3:PutObject", _PEERS))
    if role == "pruner":
        statements.append(allow("s3:DeleteObject", _PRUNED))
    return {"Version": "2012-10-17", "Statement": statements}
