"""Checkpoints in a flat bucket, on an emulator of Google Cloud Storage."""

import socket

import fsspec
import pytest
from etils import epath
from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import objects

from tests.training import tiny

pytestmark = [pytest.mark.xdist_group("runs"), pytest.mark.slow]


def download(request, response, storage, *, plain=objects.download):
    """The emulator leaves out a header that TensorStore needs for its conditional writes."""
    plain(request, response, storage)
    if response.status < 300:
        stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = stored["generation"]


@pytest.fixture
def bucket(monkeypatch):
    """Every client gets an address and credentials, or it would go looking for Google's."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", address)
    monkeypatch.setenv("TENSORSTORE_GCS_HTTP_URL", address)
    monkeypatch.setenv("TENSORSTORE_GCS_BACKEND", "gcs")
    monkeypatch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "token")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon", "endpoint_url": address})
    orbax = "orbax.checkpoint._src.path.gcs_utils"
    monkeypatch.setattr(f"{orbax}.is_hierarchical_namespace_enabled", lambda _: False)
    monkeypatch.setattr(f"{orbax}.is_zonal_bucket", lambda _: False)
    monkeypatch.setattr(objects, "download", download)
    emulator = server.create_server("127.0.0.1", port, in_memory=True, default_bucket="flat")
    emulator.start()
    yield epath.Path("gs://flat/prefix")
    emulator.stop()


def test_a_run_in_a_bucket_resumes_past_damage_and_leaves_its_neighbours(bucket, tmp_path, capsys):
    others = [bucket / name for name in ("tokens/0.bin", "older/10/commit_success.txt", "99/a")]
    for path in others:
        path.write_text("precious")
    flags = "--replicas", 8, "--checkpoint.directory", bucket
    tiny.train(tmp_path, *flags)
    before = tiny.metrics(tmp_path)
    (bucket / "8/record/metadata").write_text("{")
    tiny.train(tmp_path, *flags)

    assert "from step 18" in capsys.readouterr().err
    assert tiny.metrics(tmp_path) == before
    assert [path.read_text() for path in others] == ["precious"] * 3
    names = {path.name for path in bucket.iterdir()}
    assert names == {"4", "6", "8", "99", "damaged", "older", "tokens"}
    (kept,) = (bucket / "damaged").iterdir()
    assert (kept / "record/metadata").read_text() == "{"
