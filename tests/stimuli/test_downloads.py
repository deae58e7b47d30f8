"""The real download code, against a loopback server and local dataset repositories filled from $TLLOC_DATA."""

import hashlib
import socket
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

import datasets
import pytest
from huggingface_hub import constants as hub
from loopback import serve_on_loopback

import tlloc
from tlloc import load_benchmark
from tlloc.stimuli.benchmarks import CATALOG


@pytest.fixture
def redirect_remote(monkeypatch, tmp_path):
    """Return a function that hides the local files and replaces fields of a benchmark's remote source."""

    def redirect(name, **changes):
        monkeypatch.setenv("TLLOC_DATA", str(tmp_path / "empty"))
        monkeypatch.setenv("TLLOC_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False, raising=False)
        monkeypatch.setitem(CATALOG, name, replace(CATALOG[name], remote=replace(CATALOG[name].remote, **changes)))

    return redirect


def make_file_handler(directory, requested, suffix=b""):
    class FileHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested.append(self.path)
            contents = (directory / unquote(self.path).partition("/files/")[2]).read_bytes() + suffix
            self.send_response(200)
            self.send_header("Content-Length", str(len(contents)))
            self.send_header("ETag", hashlib.sha1(contents).hexdigest())
            self.send_header("X-Repo-Commit", CATALOG["multiblimp"].remote.revision)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(contents)

        do_HEAD = do_GET

    return FileHandler


@pytest.mark.parametrize(
    ("name", "directory_name"),
    [
        ("sling", "sling"),
        ("syntaxgym", "syntaxgym"),
        ("gulordava", "gulordava"),
        ("langloc", "langloc"),
        ("linzen", "linzen-converted-to-lgd"),
        ("lexical-control", "paper-stimuli"),
    ],
)
def test_pinned_files_are_fetched_lazily_and_once(data, redirect_remote, name, directory_name):
    expected = dict(load_benchmark(directory_name if name == "linzen" else name))
    requested = []
    with serve_on_loopback(make_file_handler(data / directory_name, requested)) as address:
        redirect_remote(name, address=f"{address}/files/")
        benchmark = load_benchmark(name)
        assert not requested
        assert dict(benchmark) == expected
    assert len(requested) == len(set(requested)) > 0
    assert dict(load_benchmark(name)) == expected  # from the cache: the server is gone


def test_changed_file_is_refused_and_not_cached(data, redirect_remote, tmp_path):
    with serve_on_loopback(make_file_handler(data / "sling", [], suffix=b"\n")) as address:
        redirect_remote("sling", address=f"{address}/files/")
        with pytest.raises(tlloc.InputError, match="SHA256"):
            load_benchmark("sling")["any"]
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_multiblimp_from_the_hub(data, redirect_remote, monkeypatch):
    expected = dict(load_benchmark("multiblimp", language="eng"))
    requested = []
    with serve_on_loopback(make_file_handler(data / "multiblimp", requested)) as address:
        redirect_remote("multiblimp")
        monkeypatch.setattr(hub, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/{revision}/files/{filename}")
        assert dict(load_benchmark("multiblimp", language="eng")) == expected
    revision = CATALOG["multiblimp"].remote.revision
    assert set(requested) == {f"/datasets/jumelet/multiblimp/{revision}/files/eng/data.tsv"}


@pytest.mark.parametrize(("name", "phenomenon"), [("blimp", "causative"), ("rublimp", "tense_marker")])
def test_dataset_repository(data, redirect_remote, tmp_path, name, phenomenon):
    local = load_benchmark(name)
    repository = tmp_path / "repository"
    sides = {"good": "sentence_good", "bad": "sentence_bad"}
    if name == "rublimp":
        sides = {"good": "source_sentence", "bad": "target_sentence"}
    (repository / phenomenon).mkdir(parents=True)
    local[phenomenon].to_frame().rename(columns=sides).to_parquet(repository / phenomenon / "train-0.parquet")
    card = f"---\nconfigs:\n- config_name: {phenomenon}\n  data_files: {phenomenon}/train-*\n---\n"
    (repository / "README.md").write_text(card)

    redirect_remote(name, address=str(repository))
    published = load_benchmark(name)
    assert published.categories == local.categories
    assert published[phenomenon] == local[phenomenon]


def test_offline_error_names_the_data_directory(redirect_remote, tmp_path, monkeypatch):
    with socket.socket() as non_listening:
        non_listening.bind(("127.0.0.1", 0))
        redirect_remote("sling", address=f"http://127.0.0.1:{non_listening.getsockname()[1]}/")
        with pytest.raises(tlloc.InputError, match="Cannot download") as raised:
            load_benchmark("sling")["any"]
    assert str(tmp_path / "empty" / "sling") in str(raised.value)

    monkeypatch.delenv("TLLOC_DATA")
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(tlloc.InputError, match=r"\$TLLOC_DATA/blimp"):
        load_benchmark("blimp")["causative"]
    with pytest.raises(tlloc.InputError, match=r"\$TLLOC_DATA/multiblimp"):
        load_benchmark("multiblimp")
