"""The bucket policies, on an S3 server that enforces them."""

import json
from fnmatch import fnmatch

import pytest

from scripts.benchmarking import seaweed
from scripts.benchmarking.made_up import Tally, key_of
from sparseloco_jax import buckets, cli
from sparseloco_jax.data.remote import listing
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm import founder, opening
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.store.policies import policy
from sparseloco_jax.swarm.store.store import Store

URL = "s3://swarm/ours"
PRUNED = [f"rounds/3/{folder}/a" for folder in ("payloads", "present", "wanted", "tickets")]
PRUNED += ["parts/3/a", "snapshots/3/index", "leases/3-a"]
KEPT = ["rounds/3/manifest.0", "reports/3/a"]
FOUNDERS = ["run.json", "log/1", "copies/log/1", "copies/run.json", "files/a"]
MAY = {
    "peer": {"write": PRUNED + KEPT, "delete": []},
    "pruner": {"write": [], "delete": PRUNED},
    "viewer": {"write": [], "delete": []},
}


@pytest.mark.parametrize("url", ["folder", "gs://a/b", "s3://a/*", "s3://a/${aws:username}"])
def test_a_policy_is_refused_for_a_store_that_it_could_not_name(url):
    with pytest.raises(UserError, match="s3://BUCKET/PATH"):
        policy(url, "peer")


def test_a_peers_policy_reads_the_corpus_that_the_swarm_names(tmp_path, monkeypatch, capsys):
    paths = ["s3://data/web/**/part-[01].txt", "s3://swarm/books/", "gs://elsewhere/a", "local"]
    config, store = {"trainer": {"data": {"path": paths}}}, Store(Bucket(str(tmp_path)))
    founder.found(store, key_of("founder"), Tally(), Settings(), config=config)
    monkeypatch.setattr(buckets, "open_bucket", lambda url, *_, **__: pytest.fail(f"Opened {url}."))
    monkeypatch.setattr(opening, "Bucket", lambda _: store.backend)

    def readable(*words):
        cli.main(["swarm", "policy", URL, *words])
        reads = json.loads(capsys.readouterr().out)["Statement"][1]["Resource"]
        keys = ["data/web/part-0.txt", "data/web/a/part-1.txt", "swarm/books/a", "swarm/books2/a"]
        return [any(fnmatch(f"arn:aws:s3:::{key}", one) for one in reads) for key in keys]

    assert readable("peer") == [True, True, True, False]
    assert readable("viewer") == [False] * 4
    assert readable("peer", "--data", "s3://swarm/books2") == [False, False, False, True]
    with pytest.raises(UserError, match="no single bucket"):
        policy(URL, "peer", ["s3://*/a"])


def allowed(request, *arguments):
    try:
        request(*arguments)
    except UserError:
        return False
    return True


@pytest.mark.slow
@pytest.mark.skipif(not seaweed.binary(), reason="SeaweedFS is not installed.")
def test_each_role_can_do_its_part_and_no_more(tmp_path, monkeypatch):
    def identity(name, access_key, **rights):
        keys = {"accessKey": access_key, "secretKey": seaweed.SECRET}
        return {"name": name, "credentials": [keys], **rights}

    def bucket(access_key, url=URL):
        for name, value in (server.environment | {"AWS_ACCESS_KEY_ID": access_key}).items():
            monkeypatch.setenv(name, value)
        return Bucket(url)

    config = tmp_path / "s3.json"
    # With its IAM service on, SeaweedFS ignores the policies of this file, and denies everything.
    server = seaweed.Seaweed(tmp_path, flags=[f"-s3.config={config}", "-s3.iam=false"])
    admin = server.environment["AWS_ACCESS_KEY_ID"]
    users = [identity(role, f"key-of-{role}", policyNames=[role]) for role in MAY]
    users.append(identity("founder", admin, actions=["Admin"]))
    corpus = "s3://swarm/corpus"
    policies = [{"name": r, "content": json.dumps(policy(URL, r, [corpus]))} for r in MAY]
    config.write_text(json.dumps({"identities": users, "policies": policies}))
    with server:
        keys, owner = PRUNED + KEPT + FOUNDERS, bucket(admin)
        bucket(admin, "s3://swarm/theirs").create("parts/3/a", b"x")
        bucket(admin, corpus).create("a.txt", b"text")
        for role, may in MAY.items():
            for key in keys:
                owner.create(key, b"x")
            ours, theirs = (bucket(f"key-of-{role}", url) for url in (URL, "s3://swarm/theirs"))
            assert [ours.get(key, 1) for key in [*keys, "absent"]] == [b"x"] * len(keys) + [None]
            assert ours.keys("parts") == ["parts/3/a"]
            assert [key for key in keys if allowed(ours.replace, key, b"x")] == may["write"]
            assert allowed(ours.create, "rounds/4/manifest.0", b"x") == (role == "peer")
            assert [key for key in keys if allowed(ours.delete, key)] == may["delete"]
            [entry] = (data := listing.CorpusBucket(corpus)).entries("corpus")
            assert data.read(entry, 0, 4) == b"text"
            assert not allowed(bucket(f"key-of-{role}", corpus).replace, "a.txt", b"")
            assert not allowed(theirs.get, "parts/3/a", 1)
            assert not allowed(theirs.replace, "parts/3/a", b"")
            assert not allowed(theirs.delete, "parts/3/a")
