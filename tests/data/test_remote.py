import collections
import errno
import gzip
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest

from scripts.benchmarking.seaweed import s3_environment
from sparseloco_jax.data import DataConfig, documents, open_corpus, order, prepare, shards, sources
from sparseloco_jax.data.remote import cache, files, listing, prepared, streamed
from sparseloco_jax.data.sequences import Stream
from sparseloco_jax.errors import UserError
from tests.data.samples import json_lines, opened, prose
from tests.data.server import Server
from tests.data.test_held_out import marks_in, write
from tests.data.test_sequences import assert_all_before_any_repeat, read_in_stages

ROOTS = ["s3://bucket", "hf://datasets/team/set"]
START_EARLY = streamed._OpenParcels.start_early
HERE = Path(__file__).parent


@pytest.fixture
def server(tmp_path, monkeypatch):
    """All sizes are scaled down, so that 300 kB are a large corpus."""
    (tmp_path / "served").mkdir()
    server = Server(tmp_path / "served")
    absent = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
    for name, value in (s3_environment(server.url) | absent).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SPARSELOCO_CACHE", str(tmp_path / "cache"))
    # HF_ENDPOINT sets both of these, but only as the client is imported.
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    assert huggingface_hub.hf_hub_url("team/set", "a").startswith(server.url)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    for module in (shards, cache, prepared):
        monkeypatch.setattr(module, "BLOCK", 4096)
    monkeypatch.setattr(documents, "BATCH", 20_000)
    yield server
    server.shutdown()
    server.server_close()


def upload_shards(server, tmp_path, size=300_000):
    letters = np.random.default_rng(0).integers(97, 123, size, np.uint8)
    (tmp_path / "a.txt").write_bytes(letters.tobytes())
    prepare([tmp_path / "a.txt"], server.folder / "shards", shard_tokens=100_000)
    return server.folder / "shards"


def rows(path, span, replica=0, replicas=1, length=500, **settings):
    config = DataConfig((str(path),), sequence_length=length, batch_size=1, **settings)
    stream = Stream(open_corpus(config), config, seed=0, replica=replica, replicas=replicas)
    return [bytes(stream.row(i).tokens.astype(np.uint8)) for i in span]


def cached_bytes():
    return sum(p.stat().st_size for p in (cache.cache_folder() / "fetched").glob("*.fetched"))


@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize("version", [1, 2])
def test_shards_of_each_version_are_the_same_corpus_as_at_home(server, root, version):
    shutil.copytree(home := HERE / f"shards_v{version}", server.folder / "a b")
    here, there = opened(home), opened(f"{root}/a b/")
    assert (there.fingerprint, there.tokenizer.name) == (here.fingerprint, here.tokenizer.name)
    assert there.train.stored(0, 9).tolist() == here.train.stored(0, 9).tolist()


def test_a_replica_fetches_about_its_share_and_only_once(server, tmp_path, monkeypatch):
    monkeypatch.setattr(order, "SHUFFLED_WHOLE", 0)
    monkeypatch.setattr(order, "block_rows", lambda *_: 32)
    home = upload_shards(server, tmp_path)
    for _ in range(2):
        assert rows("s3://bucket/shards", range(128), 3, 4) == rows(home, range(128), 3, 4)
        fetched = sum(size for name, size in server.sent if name.endswith(".bin"))
        assert 128 * 500 < fetched < 1.4 * 128 * 500


def test_the_hub_is_asked_once_for_a_shard_until_its_answer_expires(server, tmp_path, monkeypatch):
    monkeypatch.setattr(listing.Hub, "least_request", 16 * 4096)
    home = upload_shards(server, tmp_path)
    tokens, expected = opened(f"{ROOTS[1]}/shards").train, opened(home).train
    np.testing.assert_array_equal(tokens[:9], expected[:9])
    server.faults = [403]
    np.testing.assert_array_equal(tokens[:], expected[:])
    requests = collections.Counter(name for name, _ in server.sent)
    assert server.resolved == len(requests) + 1
    for shard in home.glob("*.bin"):
        assert requests[f"shards/{shard.name}"] == -(-shard.stat().st_size // (16 * 4096))


def test_the_cache_keeps_its_bound_and_removes_only_its_own(server, tmp_path):
    home, folder = upload_shards(server, tmp_path), tmp_path / "cache/fetched"
    folder.mkdir(parents=True)
    (folder / ("0" * 64)).write_text("not ours")
    tokens, expected = opened("s3://bucket/shards", cache_gb=3e-5).train, opened(home).train
    for at in range(0, len(expected), 10_000):
        np.testing.assert_array_equal(tokens[at : at + 10_000], expected[at : at + 10_000])
        assert 0 < cached_bytes() <= 30_000
    assert (folder / ("0" * 64)).read_text() == "not ours"


def test_a_slow_download_outlasts_what_others_fetch_meanwhile(server):
    own = cache.DiskCache(1e-4)

    def slowly():
        for n in range(40):
            own.put(f"{n:064x}", 4096, [bytes(4096)], "a block")
        yield b"late"

    own.put("f" * 64, 4, slowly(), "a block")
    assert own.get("f" * 64) == b"late"


def test_several_users_of_one_cache_keep_its_bound_together(server):
    def fill(user):
        own, largest = cache.DiskCache(1e-4), 0
        for n in range(40):
            own.put(f"{user:032x}{n:032x}", 4096, [bytes(4096)], "a block")
            with own._locked():
                largest = max(largest, cached_bytes())
        return largest

    with ThreadPoolExecutor(3) as pool:
        assert 80_000 < max(pool.map(fill, range(3))) <= 100_000


@pytest.mark.parametrize("root", ROOTS)
def test_failures_pass_and_damage_is_never_read(server, tmp_path, root):
    home = upload_shards(server, tmp_path, 9000)
    expected = opened(home).train[:].tolist()
    server.faults = ["flip"]
    tokens = opened(f"{root}/shards").train
    server.faults = [503, "drop", "flip", "flip", 429]
    assert (tokens[:].tolist(), server.faults) == (expected, [])
    for path in (tmp_path / "cache/fetched").glob("*.fetched"):
        path.write_bytes(bytes(path.stat().st_size))
    assert opened(f"{root}/shards").train[:].tolist() == expected
    shutil.rmtree(tmp_path / "cache")
    (home / "tokens-00000.bin").write_bytes(bytes(9002))
    with pytest.raises(UserError, match=r"shards/tokens-00000\.bin does not match its checksum"):
        opened(f"{root}/shards").train[:]


def test_damage_to_a_shard_of_version_1_is_found(server):
    shutil.copytree(HERE / "shards_v1", server.folder / "old")
    (path := server.folder / "old/tokens-00000.bin").write_bytes(path.read_bytes().upper())
    with pytest.raises(UserError, match="checksum"):
        opened("s3://bucket/old").train[:]


def test_what_cannot_be_read_is_named(server, tmp_path, monkeypatch):
    upload_shards(server, tmp_path, 9000)
    (server.folder / "a.bin").write_bytes(bytes(99))
    for path, message in [
        ("s3://bucket/absent", "does not exist"),
        ("hf://datasets/team/set/absent/*.gz", "does not exist"),
        ("hf://datasets/team/other", "status 404.*HF_TOKEN"),
        ("hf://set", "hf://datasets/OWNER"),
        ("ftp://bucket/a", "s3://"),
        ("s3://user:secret@bucket/a", "no credentials"),
        ("s3://bucket/a.bin", "mount the bucket"),
    ]:
        with pytest.raises(UserError, match=message):
            opened(path)
    with pytest.raises(UserError, match=r"too small for s3://bucket/shards.*--data\.cache-gb"):
        opened("s3://bucket/shards", cache_gb=1e-6)
    tokens = opened("s3://bucket/shards").train
    monkeypatch.setattr(files, "PATIENCE", 0)
    for fault, message in [(403, "refused"), (503, "does not answer")]:
        server.faults = [fault]
        with pytest.raises(UserError, match=message):
            tokens[:]


def test_a_full_disk_gets_one_message_and_loses_nothing(server, tmp_path, monkeypatch):
    home = upload_shards(server, tmp_path, 9000)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        with pytest.raises(UserError, match=r"Cannot write .*cache/fetched: No space left"):
            opened("s3://bucket/shards")
        with pytest.raises(UserError, match=r"Cannot write .*out: No space left.*resumes"):
            prepare([tmp_path / "a.txt"], tmp_path / "out")
    assert cached_bytes() == 0
    prepare([tmp_path / "a.txt"], tmp_path / "out")
    assert opened(tmp_path / "out").fingerprint == opened(home).fingerprint


@pytest.mark.parametrize("root", ROOTS)
def test_files_named_dev_and_eval_are_held_out_elsewhere_too(server, root):
    for name in ("train", "dev", "eval"):
        write(server.folder / f"set/{name}.jsonl", name, 50)
    assert marks_in(opened(f"{root}/set").train[:]) == {f"train{n}" for n in range(50)}


def upload_raw(server, count=6):
    (server.folder / "raw").mkdir()
    (server.folder / "raw/README.md").write_text("A card")
    for n in range(count):
        texts = [f"{n}.{i} {text}" for i, text in enumerate(prose(30 + n, seed=n))]
        (server.folder / f"raw/{n}.jsonl.gz").write_bytes(gzip.compress(json_lines(texts).encode()))


@pytest.mark.parametrize("root", ROOTS)
def test_small_raw_files_are_the_same_corpus_as_at_home(server, tmp_path, root):
    upload_raw(server, 2)
    home = opened(server.folder / "raw").fingerprint
    prepare([f"{root}/raw"], tmp_path / "out")
    for paths in (["raw"], ["**/*.gz"], ["raw/0.jsonl.gz", "raw/[1-9]*"]):
        assert opened(*(f"{root}/{path}" for path in paths)).fingerprint == home
    assert opened(tmp_path / "out").fingerprint == home
    (server.folder / "raw/bad.jsonl").write_text("{")
    with pytest.raises(UserError, match=f"{root}/raw/bad.jsonl, line 1"):
        opened(f"{root}/raw")


@pytest.fixture
def large_raw(server, monkeypatch):
    monkeypatch.setattr(sources, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(streamed, "PARCEL_BYTES", 1)
    monkeypatch.setattr(streamed._OpenParcels, "start_early", lambda *_: None)
    upload_raw(server)
    return "s3://bucket/raw"


@pytest.mark.parametrize("stages", [[(2, 400)], [(8, 100)], [(4, 30), (1, 50), (7, 9), (3, 200)]])
def test_large_raw_files_are_all_read_before_any_row_repeats(server, large_raw, stages):
    tokens = [opened(server.folder / f"raw/{n}.jsonl.gz", whole=True).validation for n in range(6)]
    tokens[0] = tokens[0].stretch(0, tokens[0].spaced(0.02)[0][0])
    expected = {tuple(t[i : i + 51]) for t in tokens for i in range(0, len(t) - 50, 50)}
    config = DataConfig((large_raw,), sequence_length=50)
    assert_all_before_any_repeat(read_in_stages(open_corpus(config), config, stages), expected)


def test_a_replica_fetches_only_the_files_that_it_reads_even_after_a_resize(server, large_raw):
    config = DataConfig((large_raw,), sequence_length=50)
    list(read_in_stages(open_corpus(config), config, [(2, 10), (1, 10)]))
    assert len(server.sent) <= 3


def test_streamed_files_are_not_trained_on_where_another_corpus_or_a_parent_validates(
    server, large_raw
):
    for name in "abc":
        write(server.folder / f"set/{name}.jsonl", name, 100)
    settings = {"sequence_length": 40, "batch_size": 1, "validation_fraction": 0.2}
    one, all_files = "s3://bucket/set/c.jsonl", "s3://bucket/set"
    parent = open_corpus(DataConfig((one,), **settings))
    mixture, child = (
        DataConfig((all_files, one), weights=(1, 1), **settings),
        DataConfig((all_files,), **settings),
    )
    for config, past in [(mixture, None), (child, parent.usage)]:
        corpus = open_corpus(config, past=past)
        trained = marks_in(
            *(row for rows in read_in_stages(corpus, config, [(2, 99)]) for row in rows)
        )
        assert {"a0", "b50", "c0"} <= trained
        assert not trained & marks_in(corpus.validation[:], parent.validation[:])
    with pytest.raises(UserError, match="left to validate on"):
        open_corpus(DataConfig((one,), **settings), past=open_corpus(child).usage)


def test_a_restart_reads_the_same_rows_without_fetching_the_past(server, large_raw):
    whole = rows(large_raw, range(500), length=50, cache_gb=4e-5)
    assert cached_bytes() <= 40_000
    shutil.rmtree(cache.cache_folder() / "fetched")
    server.sent.clear()
    assert rows(large_raw, [499], length=50) == whole[499:]
    assert len(server.sent) <= 2
    shutil.rmtree(cache.cache_folder())
    assert rows(large_raw, range(490, 500), length=50) == whole[490:]
    shutil.rmtree(cache.cache_folder())
    with pytest.raises(UserError, match="too small for the tokens of s3://bucket/raw"):
        rows(large_raw, range(500), length=50, cache_gb=5e-6)


def test_the_next_file_is_tokenized_before_it_is_needed(server, large_raw, monkeypatch):
    monkeypatch.setattr(streamed._OpenParcels, "start_early", START_EARLY)
    running = set(threading.enumerate())
    rows(large_raw, range(70), 0, 2, length=50)
    for thread in set(threading.enumerate()) - running:
        thread.join(20)
    expected = {f"raw/{n}.jsonl.gz" for n in (0, order.shuffled(0, 6, 0), order.shuffled(2, 6, 0))}
    assert {name for name, _ in server.sent} == expected
    assert len(expected) == 3
