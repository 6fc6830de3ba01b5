"""An S3 server on which each stranger can write only to a bucket of its own, that all can read."""

import json
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from sparseloco_jax.swarm.store.policies import policy

from .seaweed import SECRET, Seaweed


class OpenSeaweed(Seaweed):
    """The founder has the bucket "swarm", and the keys of `environment`. The public cannot list."""

    def __init__(self, folder: Path, strangers: Sequence[str], address: str = "127.0.0.1") -> None:
        # With its IAM service on, SeaweedFS ignores the identities' rights in this file.
        flags = [f"-s3.config={folder / 's3.json'}", "-s3.iam=false", "-volume.max=400"]
        super().__init__(folder, address, flags)
        self.endpoint, self.strangers = self.environment["AWS_ENDPOINT_URL"], strangers
        self._admin = self.environment["AWS_ACCESS_KEY_ID"]

        def identity(name: str, key: str, secret: str, *actions: str) -> dict[str, Any]:
            keys = {"accessKey": key, "secretKey": secret}
            return {"name": name, "credentials": [keys], "actions": actions}

        users = [identity(n, f"key-of-{n}", f"secret-of-{n}", f"Write:{n}") for n in strangers]
        users.append(identity("founder", self._admin, SECRET, "Admin"))
        (folder / "s3.json").write_text(json.dumps({"identities": users}))

    def keys_of(self, stranger: str) -> dict[str, str]:
        return {
            "OUTBOX_AWS_ACCESS_KEY_ID": f"key-of-{stranger}",
            "OUTBOX_AWS_SECRET_ACCESS_KEY": f"secret-of-{stranger}",
            "OUTBOX_AWS_ENDPOINT_URL": self.endpoint,
        }

    def _put(self, path: str, data: bytes = b"") -> None:
        request = AWSRequest("PUT", url := f"{self.endpoint}/{path}", data=data)
        request.headers["Content-Type"] = "application/json"
        S3SigV4Auth(Credentials(self._admin, SECRET), "s3", "us-east-1").add_auth(request)
        signed = urllib.request.Request(url, data, dict(request.headers), method="PUT")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(signed).close()

    def __enter__(self) -> Self:
        self.start()
        try:
            for bucket in self.strangers:
                self._put(bucket)
            for bucket in "swarm", *self.strangers:
                self._put(
                    f"{bucket}?policy", json.dumps(policy(f"s3://{bucket}", "public")).encode()
                )
        except BaseException:
            self.stop()
            raise
        return self
