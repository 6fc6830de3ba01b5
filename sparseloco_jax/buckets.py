"""S3, GCS and Azure through obstore: opening one, and telling which of its errors pass."""

import json
import os
import queue
import random
import re
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

from sparseloco_jax.errors import UserError, require

T = TypeVar("T")
SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss")
SILENCE = 300.0
"""Seconds without a byte after which a connection counts as dead."""
SLOW_UPLOAD = 4000
"""Bytes a second. An upload that seems slower than this may be stuck."""
_SECRET = re.compile(r"(OUTBOX_AWS|AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN).*")
_REFUSALS = re.compile(
    "NoSuchBucket|ContainerNotFound|Permission denied|Read-only file system|Not a directory|"
    "builder error|NotImplemented|redirect without LOCATION|following redirect|InvalidCertificate"
)
_STATUS = re.compile(r"status code: (\d{3})")
_PASSING_4XX = re.compile("<Code>(RequestTimeout|IncompleteBody|BadDigest|SlowDown)</Code>")
_NOT_RENEWED = "The credentials could not be renewed"
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_profile_secrets: set[str] = set()
_renewed: set[str] = set()
"""The stores whose AWS keys are replaced when they expire."""


class StoreDown(OSError):
    """A request failed in a way that may pass. A write may or may not have happened."""


def scrub(text: str) -> str:
    """One line of a store's complaint, without query strings or credentials."""
    secrets = [value for name, value in os.environ.items() if _SECRET.fullmatch(name)]
    for secret in (*secrets, *_profile_secrets):
        if len(secret) >= 4:
            text = text.replace(secret, "***")
    text = re.sub(r"\?[^\s\"']+=[^\s\"']+", "", text.partition("Debug source")[0])
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:600]


def refuse_credentials(url: str) -> None:
    """A URL is shown in messages and stored with runs, so it must hold no secret."""
    if re.search(r"://([^/]*:.*@|.*\?)", url, re.DOTALL):
        raise UserError(
            "A bucket's URL must hold no credentials. Put them in the environment, for "
            "example in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )


def _renewing(fetch: Callable[[], T], passes: Callable[[Exception], bool]) -> Callable[[], T]:
    """A credential provider that marks the failures which an outage may cause, for `attempt`."""
    has_worked = False

    def provider() -> T:
        nonlocal has_worked
        try:
            credentials = fetch()
        except Exception as error:  # The SDKs pass on those of helper programs and HTTP libraries.
            if passes(error) or (has_worked and "denied" not in str(error).lower()):
                raise StoreDown(f"{_NOT_RENEWED}: {error}") from None
            raise
        has_worked = True
        return credentials

    return provider


def _aws_options(url: str, extra: str) -> dict[str, Any]:
    """What the profile in ~/.aws adds to the environment, which goes first."""
    session = require("botocore.session", extra).Session()
    from botocore import exceptions
    from botocore.configprovider import ConfiguredEndpointProvider

    def current() -> dict[str, Any]:
        keys = credentials.get_frozen_credentials()
        _profile_secrets.update(filter(None, (keys.access_key, keys.secret_key, keys.token)))
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            # obstore asks again five minutes before this, and botocore knows when to renew.
            "expires_at": datetime.now(UTC) + timedelta(minutes=6),
        }

    def passes(error: Exception) -> bool:
        if isinstance(error, exceptions.ClientError):
            status = error.response["ResponseMetadata"].get("HTTPStatusCode", 0)
            return status >= 500 or "Throttl" in str(error)
        return isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)

    # Some servers have no bulk delete, and objects are deleted one at a time anyway.
    options: dict[str, Any] = {"disable_bulk_delete": True}
    fixed = "AWS_ACCESS_KEY_ID" in os.environ
    try:
        profile = session.get_scoped_config()
        if endpoint := ConfiguredEndpointProvider(session.full_config, profile, "s3").provide():
            options["endpoint"] = endpoint
        if "region" in profile and not {"AWS_REGION", "AWS_DEFAULT_REGION"} & set(os.environ):
            options["region"] = profile["region"]
        if profile and not fixed:
            chain = session.get_component("credential_provider")
            for machine_role in ("container-role", "iam-role"):  # obstore asks for these itself.
                chain.remove(machine_role)
            if credentials := chain.load_credentials():
                options["credential_provider"] = _renewing(current, passes)
                fixed = not hasattr(credentials, "refresh_needed")
    except (exceptions.BotoCoreError, exceptions.ClientError, OSError, ValueError) as error:
        raise UserError(f"Cannot use the AWS profile: {scrub(str(error))}") from None
    (_renewed.discard if fixed else _renewed.add)(url)
    return options


def _google_options(extra: str) -> dict[str, Any]:
    """obstore reads keys and users' logins, but not federated or impersonated accounts."""
    gcloud = Path(os.environ.get("CLOUDSDK_CONFIG") or "~/.config/gcloud").expanduser()
    named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    path = Path(named or gcloud / "application_default_credentials.json")
    if any(name.startswith("GOOGLE_SERVICE_ACCOUNT") for name in os.environ) or not path.is_file():
        return {}
    auth = require("google.auth", extra)
    from google.auth import credentials, exceptions
    from obstore.auth.google import GoogleCredentialProvider

    try:
        if json.loads(path.read_bytes())["type"] in ("service_account", "authorized_user"):
            return {}
        # Given the scopes here, it would go on to look up a project that nothing needs.
        account, _ = auth.default()
    except (exceptions.GoogleAuthError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"Cannot use the credentials in {path}: {scrub(str(error))}") from None

    def passes(error: Exception) -> bool:
        return isinstance(error, exceptions.TransportError) or getattr(error, "retryable", False)

    provider = GoogleCredentialProvider(credentials.with_scopes_if_required(account, _SCOPES))
    return {"credential_provider": _renewing(provider, passes)}


def open_bucket(url: str, extra: str, *, uploads: bool = False, **given: Any) -> Any:
    """An obstore store that makes single attempts. `extra` is named if a package is missing.

    Only silence ends a request, never its length. obstore takes the time spent sending for
    silence, so a store for `uploads` has no limit at all: give its requests to `upload`.
    Options that are `given` take the place of an AWS profile.
    """
    refuse_credentials(url)
    obstore = require("obstore", extra)
    options = given or (_aws_options(url, extra) if url.startswith("s3") else {})
    options |= _google_options(extra) if url.startswith("gs") else {}
    client: dict[str, Any] = {"timeout": timedelta(days=365)}
    if not uploads:
        client["read_timeout"] = timedelta(seconds=SILENCE)
    endpoint = os.environ.get("GOOGLE_BASE_URL") if url[:2] == "gs" else options.get("endpoint")
    if (endpoint or url).startswith("http://"):
        client["allow_http"] = True
    # It would take some web addresses for buckets, and look for credentials.
    kind = obstore.store.HTTPStore if url.startswith("http") else obstore.store
    try:
        return kind.from_url(url, client_options=client, retry_config={"max_retries": 0}, **options)
    except (obstore.exceptions.BaseError, OSError, ValueError) as error:
        raise UserError(f"Cannot open the store {url}: {scrub(str(error))}") from None


def upload(put: Callable[[], T], size: int) -> T:
    """The outcome of `put`, which must be safe to repeat.

    A slow upload cannot be told from a stuck one, so neither is given up. A second one joins it,
    and the first to end gives the outcome.
    """
    outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcomes.put((put(), None))
        except BaseException as error:
            outcomes.put((None, error))

    patience = SILENCE + size / SLOW_UPLOAD
    while True:
        threading.Thread(target=run, daemon=True).start()
        try:
            result, error = outcomes.get(timeout=patience)
        except queue.Empty:
            patience *= 2
        else:
            if error:
                raise error
            return result


def _is_refusal(text: str) -> bool:
    status = int(match[1]) if (match := _STATUS.search(text)) else 0
    if status in (404, 408, 409, 425, 429, 499) or _PASSING_4XX.search(text):
        return "NoSuchBucket" in text or "ContainerNotFound" in text
    return 300 <= status < 500 or status in (501, 505, 507) or bool(_REFUSALS.search(text))


def attempt(url: str, request: Callable[[], T]) -> T:
    """Makes a request of obstore once.

    Raises:
      FileNotFoundError: the bucket has no such object.
      StoreDown: the request may succeed later.
      UserError: it will not.
    """
    from obstore import exceptions

    refusals = exceptions.PermissionDeniedError, exceptions.UnauthenticatedError
    try:
        return request()
    except (exceptions.BaseError, OSError, NotImplementedError) as error:
        reason = scrub(str(error))
        if _NOT_RENEWED in reason or (url in _renewed and "<Code>ExpiredToken<" in str(error)):
            raise StoreDown(reason) from None
        if isinstance(error, (*refusals, NotImplementedError)) or _is_refusal(str(error)):
            raise UserError(
                f"The store {url} refused a request. Check the bucket's name, and the credentials, "
                f"region and endpoint in the environment. It said: {reason}"
            ) from None
        absent = isinstance(error, FileNotFoundError | exceptions.NotFoundError)
        raise (FileNotFoundError if absent else StoreDown)(reason) from None


def insist(
    request: Callable[[], T],
    patience: float,
    failed: Callable[[StoreDown, float], None] = lambda *_: None,
    now: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], None] = time.sleep,
    jitter: Callable[[float, float], float] = random.uniform,
) -> T:
    """Repeats `request`, with back-off, while it raises `StoreDown`, for `patience` seconds.

    `failed` is given each error, and the seconds since the first attempt.
    """
    started, pause = now(), 0.1
    while True:
        try:
            return request()
        except StoreDown as error:
            if now() - started >= patience:
                raise UserError(
                    f"The store does not answer: {error}. Check its URL, and the endpoint and "
                    "credentials in the environment."
                ) from None
            failed(error, now() - started)
        # Clients that failed together must not come back together.
        sleep(pause * jitter(0.5, 1))
        pause = min(2 * pause, 8)
