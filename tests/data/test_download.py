"""`embed glove`, against a stand-in for the hub on loopback. The real file is not fetched."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from click.testing import CliRunner
from conftest import tiny_settings
from fake_kaggle import zipped

import quora_han
from quora_han.cli.training import embed
from quora_han.core.sample import SAMPLE
from quora_han.data.vector_store import open_store

LINES = "".join(f"{word} {len(word)} 0.5\n" for word in ["Why", "is", *map(str, range(500))])
ARCHIVE = zipped({"glove.840B.300d.txt": LINES})


class Hub(BaseHTTPRequestHandler):
    """Redirects to the archive as the hub does, and notes the byte that each request starts at."""

    def do_GET(self):
        hub = self.server
        if self.path == "/stanfordnlp/glove/resolve/main/glove.840B.300d.zip":
            self.send_response(302)
            self.send_header("Location", "/storage")
            return self.end_headers()
        asked = int(self.headers.get("Range", "bytes=0-")[6:-1])
        hub.asked.append(asked)
        start = asked if hub.has_ranges else 0
        body = hub.content[start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body[: hub.breaks_at])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        vars(server).update(asked=[], content=ARCHIVE, has_ranges=True, breaks_at=None)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("QUORA_HAN_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def embed_glove(*options):
    return CliRunner().invoke(embed, ["glove", *options], catch_exceptions=False).stdout.strip()


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_broken_transfer_goes_on_where_it_stopped(hub, has_ranges):
    hub.has_ranges, hub.breaks_at = has_ranges, 1000
    with pytest.raises(quora_han.RunError, match="where it stopped"):
        embed_glove("--out", "store")
    hub.breaks_at = None
    assert open_store(Path(embed_glove("--out", "store"))).matrix.shape == (504, 2)
    embed_glove("--out", "second")
    assert hub.asked == [0, 1000]


def test_a_damaged_download_is_not_kept(hub):
    hub.content = ARCHIVE.replace(b"Why 3", b"Why 4")
    with pytest.raises(quora_han.RunError, match="damaged"):
        embed_glove()
    hub.content = ARCHIVE
    assert open_store(Path(embed_glove())).name == "glove"


@pytest.mark.slow
def test_train_names_the_ways_forward_and_then_finds_the_store(hub):
    with pytest.raises(quora_han.InputError, match=r"embed glove.*--vectors.*--preset tfidf"):
        quora_han.train(SAMPLE / "train.csv", "run", tiny_settings())
    store = Path(embed_glove()).resolve()
    run = quora_han.train(SAMPLE / "train.csv", "run", tiny_settings())
    assert run.record["vectors"]["glove"]["path"] == str(store)


def test_a_file_of_that_name_wins(hub):
    Path("glove").write_text("Why 1 2 3\n")
    assert open_store(Path(embed_glove("--out", "store"))).matrix.shape == (3, 3)
    assert not hub.asked
