import errno
import os
import threading

import pytest

from scripts.benchmarking import seaweed
from scripts.benchmarking.made_up import Direct
from sparseloco_jax.buckets import StoreDown, scrub
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.founder import probe
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.store.clock import Clock, Stopped
from sparseloco_jax.swarm.store.store import Store

pytestmark = pytest.mark.xdist_group("swarm")


class Hasty(Clock):
    def __init__(self):
        super().__init__()
        self.pauses = []

    def now(self):
        return sum(self.pauses)

    def sleep(self, seconds):
        self.pauses.append(seconds)


def test_objects_are_written_once_and_listed_by_folder(url):
    store = Store(Bucket(url, make=True))
    probe(store)
    assert store.create("rounds/1/a", b"first") == b"first"
    assert store.create("rounds/1/a", b"other") == b"first"
    assert store.create("rounds/10/b", b"", 9) == store.create("rounds/10/b", b"late") == b""
    assert store.put_back("rounds/1/a", b"mended")
    assert store.get("rounds/1/a", 9) == b"mended"
    assert store.keys("rounds/1") == ["rounds/1/a"]
    assert (store.get("rounds/1/a", 4), store.get("absent", 4)) == (b"", None)
    for _ in range(2):
        store.delete("rounds/1/a")
    assert store.keys("") == ["rounds/10/b"]


def test_a_store_that_overwrites_or_lists_late_is_refused():
    class Overwriting(Direct):
        def create(self, key, data):
            self.objects[key] = data
            return True

    class Late(Direct):
        def keys(self, prefix):
            return []

    with pytest.raises(UserError, match="several writers"):
        probe(Store(Overwriting({})))
    with pytest.raises(UserError, match="lists new objects late"):
        probe(Store(Late({})))


class Flaky(Direct):
    """Writes succeed, but the first answers are lost."""

    lost = 12

    def create(self, key, data):
        created = super().create(key, data)
        self.lost -= 1
        if self.lost >= 0:
            raise StoreDown("timed out")
        return created

    def get(self, key, limit):
        self.lost -= 1
        if self.lost >= 0:
            raise StoreDown("timed out")
        return super().get(key, limit)


class Throttled(Direct):
    """As R2 and GCS, it turns away writes to a key that others keep writing."""

    def create(self, key, data):
        self.replace(key, data)

    def replace(self, key, data):
        self.objects[key] = b"theirs"
        raise StoreDown("429")


def test_a_write_that_is_turned_away_is_not_repeated_once_another_has_done_it():
    store = Store(Throttled({}), clock := Hasty(), patience=3)
    assert store.create("key", b"ours", 10) == b"theirs"
    store.backend.create = lambda *_: False
    store.backend.objects["key"] = b"rotten"
    assert store.put_back("key", b"theirs")
    assert len(clock.pauses) == 2


def test_a_write_whose_answer_is_lost_is_retried_with_back_off_and_read_back():
    clock, said = Hasty(), []
    assert Store(Flaky({}), clock, said.append).create("key", b"ours") == b"ours"
    assert clock.pauses[0] <= 0.1 < 4 <= clock.pauses[-1] <= 8
    assert "keeps trying: timed out" in said[0]


def test_waiting_for_the_store_ends_with_patience_or_a_stop():
    with pytest.raises(UserError, match="does not answer: timed out"):
        Store(Flaky({}), Hasty(), patience=3).create("key", b"")
    stop = threading.Event()
    stop.set()
    with pytest.raises(Stopped):
        Store(Flaky({}), Clock(stop)).create("key", b"")


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        ("s3://name:hunter2@bucket/run", "no credentials"),
        ("az://container/run?sig=hunter2", "no credentials"),
        ("s3://name:hunter2/with/slashes@bucket/run", "no credentials"),
        ("x://[x", "s3://BUCKET/PATH"),
        ("ftp://bucket/run", "s3://BUCKET/PATH"),
        ("", "s3://BUCKET/PATH"),
        ("no/such/directory", "no such directory"),
    ],
)
def test_a_bad_location_is_refused_without_repeating_a_secret(bad, complaint):
    with pytest.raises(UserError, match=complaint) as caught:
        Bucket(bad)
    assert "hunter2" not in str(caught.value)


def test_complaints_lose_credentials_and_terminal_codes(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter2")
    text = "GET /run?sv=1&sig=abc failed:\n\x1b[2J token hunter2 expired"
    assert scrub(text) == "GET /run failed: [2J token *** expired"


@pytest.mark.skipif(not seaweed.binary(), reason="needs SeaweedFS")
def test_wrong_credentials_and_a_missing_bucket_are_named_rather_than_retried(url, monkeypatch):
    with pytest.raises(UserError, match="refused a request"):
        Store(Bucket("s3://no-such-bucket/run")).get("run.json", 9)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(UserError, match="refused a request") as caught:
        Store(Bucket(url)).get("run.json", 9)
    assert "hunter2" not in str(caught.value)


def test_a_directory_syncs_an_object_before_it_appears_and_then_its_folder(tmp_path, monkeypatch):
    bucket, path, synced = Bucket(str(tmp_path)), tmp_path / "rounds/1/a", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    assert bucket.create("rounds/1/a", b"first")
    before = [(p.stat().st_ino, False) for p in (tmp_path, tmp_path / "rounds", path)]
    assert synced == [*before, (path.parent.stat().st_ino, True)]
    assert not bucket.create("rounds/1/a", b"other")
    bucket.replace("rounds/1/a", b"again")
    assert [p.read_bytes() for p in path.parent.iterdir()] == [b"again"]


def test_a_full_or_vanished_directory_is_named_and_not_retried(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = Store(Bucket(str(tmp_path / "store"), make=True))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match="store/a: No space left"):
        store.create("a", b"data")
    (tmp_path / "store").rmdir()  # So nothing was left in it.
    with pytest.raises(UserError, match="store/b/c: No such file"):
        store.create("b/c", b"data")
