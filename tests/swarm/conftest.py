import os
import shutil
import uuid

import pytest

from scripts.benchmarking import seaweed

OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
OFFLINE += ["--disable-background-networking", "--disable-component-update"]


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch, tmp_path):
    """No test may find the user's key, or the credentials of the user's cloud."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    for name in list(os.environ):
        if name.startswith(("AWS_", "OUTBOX_AWS_", "AZURE_", "GOOGLE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws-credentials"))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if seaweed.binary() is None:
        yield None
        return
    with seaweed.Seaweed(tmp_path_factory.mktemp("seaweed")) as running:
        yield running


@pytest.fixture
def url(server, tmp_path, monkeypatch, _own_settings):
    """An empty store: on SeaweedFS where it is installed, and otherwise a directory."""
    if server is None:
        return str(tmp_path / "store")
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://swarm/{uuid.uuid4().hex}"


@pytest.fixture(scope="module")
def window():
    """One for all tests, as opening a window costs more than most of them."""
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed.")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE).new_page()


@pytest.fixture
def tab(window):
    window.set_viewport_size({"width": 360, "height": 740})
    window.emulate_media(color_scheme="light")
    errors = []
    window.on("pageerror", lambda error: errors.append(error))
    yield window
    window.goto("about:blank")
    assert errors == []
