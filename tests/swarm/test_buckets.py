"""Slow and unwilling S3 servers, played by one on loopback."""

import http.server
import json
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from scripts.benchmarking.seaweed import s3_environment
from sparseloco_jax import buckets
from sparseloco_jax.buckets import StoreDown
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.store.bucket import Bucket


class Handler(http.server.BaseHTTPRequestHandler):
    def serve(self):
        self.server.seen.append(self)
        self.server.behave(self)

    do_GET = do_PUT = do_POST = do_DELETE = serve

    def answer(self, status=200, body=b"", pause=0):
        length = int(self.headers.get("Content-Length", 0))
        for start in range(0, length, 2**16):
            self.rfile.read(min(2**16, length - start))
            time.sleep(pause)
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", self.date_time_string())
        self.end_headers()
        for piece in (body[n : n + 1] for n in range(len(body))) if pause else [body]:
            self.wfile.write(piece)
            time.sleep(pause)

    def log_message(self, *_):
        pass


@pytest.fixture
def fake(monkeypatch, _own_settings):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.behave, server.over = [], Handler.answer, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        # Should a test lose its credentials, the search for a machine's role ends here too.
        for name, value in (
            s3_environment(server.url) | {"AWS_METADATA_ENDPOINT": server.url}
        ).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def requests():
    bucket = Bucket("s3://bucket/run")
    yield lambda: bucket.get("key", 9)
    yield lambda: bucket.create("key", b"data")
    yield lambda: bucket.keys("rounds")
    yield lambda: bucket.delete("key")


def test_answers_that_will_not_change_are_refusals_and_the_others_pass(fake):
    asks = list(requests())
    for status, code, kind in [
        (301, "PermanentRedirect", UserError),
        (400, "InvalidToken", UserError),
        (400, "ExpiredToken", UserError),
        (400, "AuthorizationHeaderMalformed", UserError),
        (400, "AnythingElse", UserError),
        (401, "Unauthorized", UserError),
        (403, "AccessDenied", UserError),
        (404, "NoSuchBucket", UserError),
        (405, "MethodNotAllowed", UserError),
        (501, "NotImplemented", UserError),
        (507, "StorageFull", UserError),
        (400, "RequestTimeout", StoreDown),
        (408, "Timeout", StoreDown),
        (429, "TooManyRequests", StoreDown),
        (500, "InternalError", StoreDown),
        (503, "SlowDown", StoreDown),
    ]:
        body = f"<Error><Code>{code}</Code></Error>".encode()
        fake.behave = lambda request, answer=(status, body): request.answer(*answer)
        for ask in asks:
            with pytest.raises(kind, match="region" if status == 301 else code):
                ask()
    fake.behave = lambda request: None  # The connection is dropped.
    for ask in asks:
        with pytest.raises(StoreDown):
            ask()


def test_transfers_that_make_progress_outlast_the_limit_on_silence(fake, monkeypatch):
    monkeypatch.setattr(buckets, "SILENCE", 0.5)
    bucket = Bucket("s3://bucket/run")
    fake.behave = lambda request: request.answer(pause=0.04)
    assert bucket.create("key", bytes(20 * 2**16))
    fake.behave = lambda request: request.answer(body=b"slow" * 5, pause=0.04)
    assert bucket.get("key", 99) == b"slow" * 5
    assert len(fake.seen) == 2


def test_a_server_that_falls_silent_holds_no_request_for_ever(fake, monkeypatch):
    monkeypatch.setattr(buckets, "SILENCE", 0.1)
    bucket, first = Bucket("s3://bucket/run"), threading.Lock()
    fake.behave = lambda request: fake.over.wait() if first.acquire(False) else request.answer()
    assert bucket.create("key", b"data")
    fake.behave = lambda request: fake.over.wait()
    with pytest.raises(StoreDown):
        bucket.get("key", 9)


def test_deleting_needs_no_bulk_delete(fake):
    fake.behave = lambda request: request.answer(501 if request.command == "POST" else 204)
    Bucket("s3://bucket/run").delete("key")
    assert [(r.command, r.path) for r in fake.seen] == [("DELETE", "/bucket/run/key")]


def test_profiles_give_credentials_region_and_endpoint(fake, tmp_path, monkeypatch):
    for name in "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION", "ENDPOINT_URL":
        monkeypatch.delenv(f"AWS_{name}")
    (tmp_path / "keys.json").write_text(
        '{"Version": 1, "AccessKeyId": "THIRD", "SecretAccessKey": "s3"}'
    )
    (tmp_path / "aws-credentials").write_text(
        "[default]\naws_access_key_id = FIRST\naws_secret_access_key = s1\n"
        "[lab]\naws_access_key_id = SECOND\naws_secret_access_key = s2\n"
        "aws_session_token = hunter2\n"
    )
    (tmp_path / "aws-config").write_text(
        f"[default]\nendpoint_url = {fake.url}\n"
        f"[profile lab]\nregion = eu-north-1\nendpoint_url = {fake.url}\n"
        f"[profile tool]\ncredential_process = cat {tmp_path}/keys.json\n"
        f"endpoint_url = {fake.url}\n"
    )

    def signer(**environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        Bucket("s3://bucket/run").get("key", 9)
        key, _, region, *_ = fake.seen[-1].headers["Authorization"].split("=")[1].split("/")
        return key, region

    assert signer() == ("FIRST", "us-east-1")
    assert signer(AWS_PROFILE="tool") == ("THIRD", "us-east-1")
    assert signer(AWS_PROFILE="lab") == ("SECOND", "eu-north-1")
    assert buckets.scrub("token hunter2") == "token ***"
    given = {"AWS_ACCESS_KEY_ID": "OWN", "AWS_SECRET_ACCESS_KEY": "s4", "AWS_REGION": "sa-east-1"}
    assert signer(**given) == ("OWN", "sa-east-1")
    with pytest.raises(UserError, match=r"AWS profile.*typo"):
        signer(AWS_PROFILE="typo")


def test_a_roles_keys_that_expire_during_an_outage_are_renewed_after_it(
    fake, tmp_path, monkeypatch
):
    for name in "ACCESS_KEY_ID", "SECRET_ACCESS_KEY":
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", fake.url)
    (tmp_path / "aws-config").write_text(
        "[default]\nrole_arn = arn:aws:iam::123456789012:role/peer\nsource_profile = own\n"
        "region = us-east-1\n[profile own]\naws_access_key_id = OWN\naws_secret_access_key = s\n"
    )

    def issuing(request):
        expiry = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
        keys = f"""<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>ROLE
        </AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>
        <Expiration>{expiry}</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"""
        request.answer(body=b"x" if request.command == "GET" else "".join(keys.split()).encode())

    def refusing(status, code):
        body = f"<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>".encode()
        return lambda request: request.answer(status, body)

    fake.behave = refusing(403, "AccessDenied")
    with pytest.raises(UserError, match="AccessDenied"):
        Bucket("s3://bucket/run").get("key", 9)
    bucket = Bucket("s3://bucket/run")
    for fake.behave in lambda request: None, refusing(503, "ServiceUnavailable"):
        with pytest.raises(StoreDown):
            bucket.get("key", 9)
    fake.behave = issuing
    assert bucket.get("key", 9) == b"x"
    assert "Credential=ROLE/" in fake.seen[-1].headers["Authorization"]
    fake.behave = refusing(400, "ExpiredToken")
    with pytest.raises(StoreDown):
        bucket.get("key", 9)


def test_keyless_google_credentials_work_and_outlast_an_outage(fake, tmp_path, monkeypatch):
    (tmp_path / "identity").write_text("from the cluster")
    account = {
        "type": "external_account",
        "audience": "pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{fake.url}/token",
        "credential_source": {"file": str(tmp_path / "identity")},
    }
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    monkeypatch.setenv("GOOGLE_BASE_URL", fake.url)
    for name in "HOST", "IP", "ROOT":
        monkeypatch.setenv(f"GCE_METADATA_{name}", fake.url.removeprefix("http://"))
    tokens = {"access_token": "POOL", "expires_in": 3600}

    def issuing(request):
        request.answer(body=json.dumps(tokens).encode() if request.command == "POST" else b"x")

    bucket = Bucket("gs://bucket/run")
    for fake.behave, kind in [
        (lambda request: None, StoreDown),
        (lambda request: request.answer(400, b'{"error": "invalid_grant"}'), UserError),
    ]:
        with pytest.raises(kind):
            bucket.get("key", 9)
    fake.behave = issuing
    assert bucket.get("key", 9) == b"x"
    assert fake.seen[-1].headers["Authorization"] == "Bearer POOL"


def test_credentials_that_have_worked_are_waited_for_unless_they_are_denied():
    def fetch():
        if errors:
            raise RuntimeError(errors.pop())

    provider, errors = buckets._renewing(fetch, passes=lambda _: False), ["no such program"]
    with pytest.raises(RuntimeError):
        provider()
    provider()
    errors += ["Access denied", "the helper found no network"]
    for kind in StoreDown, RuntimeError:
        with pytest.raises(kind):
            provider()
