"""Preparation that is interrupted, reads from a bad network, or happens on another machine."""

import base64
import gzip
import os
import shutil
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from helpers import assert_same_run, prose, refusal, resume, serving, train

from common import files, urls
from common.messages import UserError
from configs.settings import Settings
from data import corpus
from data.readers import download
from runtime.store.folder import read_record

TEXT = prose(60_000)


def ids(*names, **settings):
    tokens = corpus.prepare(Settings(data=names, vocab_size=400, **settings)).train
    return tokens.read(0, tokens.count).tolist()


@pytest.fixture(autouse=True)
def a_text(no_pauses, cache):
    Path("a.txt").write_text(TEXT, encoding="utf-8")


def test_what_prepare_only_made_trains_where_the_text_is_missing(cache, monkeypatch):
    train("a.txt", "unused", "--prepare-only")
    assert not Path("unused").exists()
    Path("there").mkdir()
    shutil.copytree(cache, "there/copy")
    here = train("a.txt", "run", "--steps 4 --warmup 0 --decay 0").absolute()
    Path("a.txt").unlink()
    monkeypatch.chdir("there")
    monkeypatch.setenv("NANOGLU_CACHE", "copy")
    resume(train("a.txt", "run", "--steps 2 --warmup 0 --decay 0"), "--steps 4")
    assert read_record(Path("run")) | {"history": []} == read_record(here)
    assert "does not fit" in refusal(train, "a.txt", "other", "--vocab-size 500")
    for other in "b.txt", "elsewhere/a.txt":
        assert "no such file" in refusal(train, other, "other")
    monkeypatch.setenv("NANOGLU_CACHE", str(Path("copy").absolute()))
    monkeypatch.chdir("run")
    resume(".", "--steps 5")


def test_a_urls_secret_is_stored_nowhere_and_the_run_still_resumes(cache):
    with answering(lambda *_: (200, {}, TEXT.encode())) as url:
        flags = "--steps 2 --data", [f"{url}/a.txt?v=1&token=s3cret"]
        resume(train("a.txt", "run", *flags), "--steps 3")
        assert not [p for p in Path().rglob("*") if p.is_file() and b"s3cret" in p.read_bytes()]
        shutil.rmtree(cache)
        urls._WHOLE.clear()  # as in a new process
        assert "give the whole URL again" in refusal(resume, "run", "--steps 4")
        resume(shutil.copytree("run", "twin"), *flags, "--steps 4")
    resume("run", "--steps 4")
    assert_same_run("run", "twin")


def answering(answer):
    """`answer(request, its number)` gives the status, the headers and the body."""

    class Handler(BaseHTTPRequestHandler):
        requests = []

        def log_message(self, *_):
            pass

        def do_GET(self):
            self.requests.append(self)
            status, headers, body = answer(self, len(self.requests))
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command != "HEAD" else b"")

        do_HEAD = do_POST = do_GET

    return serving(Handler)


def test_a_password_in_a_url_logs_in_and_is_never_shown():
    def answer(request, number):
        assert not request.headers["User-Agent"].startswith("Python-urllib")  # Cloudflare bars it.
        right = (
            request.headers["Authorization"] == f"Basic {base64.b64encode(b'me:s3cret').decode()}"
        )
        return (200, {}, TEXT.encode()) if right else (401, {}, b"")

    with answering(answer) as url:
        assert ids(url.replace("//", "//me:s3cret@") + "/a.txt") == ids("a.txt")
        wrong = url.replace("//", "//you:s3cret@") + "/a.txt?token=s3cret"
        messages = [refusal(train, "a.txt", "run", "--data", [wrong])]
    assert "401" in messages[0]
    for gone in wrong, "http://me:s3cret@127.0.0.1:port/a.txt", "http://me:s3cret@/a.txt":
        messages.append(refusal(train, "a.txt", "run", "--data", [gone]))
    assert "s3cret" not in " ".join(messages)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_text_that_the_server_compresses_is_text(name):
    with answering(
        lambda *_: (200, {"Content-Encoding": "gzip"}, gzip.compress(TEXT.encode()))
    ) as url:
        assert ids(f"{url}/{name}") == ids("a.txt")


def test_a_server_that_is_not_ready_is_asked_again_and_its_excuse_is_no_text():
    def answer(request, number):
        return (200, {}, TEXT.encode()) if number == 30 else (202, {}, b"Your file is on its way.")

    with answering(answer) as url:
        with pytest.raises(UserError, match="202"):
            ids(f"{url}/a.txt")
        assert ids(f"{url}/a.txt") == ids("a.txt")


@pytest.mark.parametrize("tagged", [False, True])
def test_a_url_gives_what_it_holds_now_and_the_last_copy_without_a_network(
    tagged, capsys, no_pauses
):
    def answer(request, number):
        body = Path("a.txt").read_bytes()
        return 200, {"ETag": hash(body)} if tagged else {}, body

    with answering(answer) as url:
        before = ids(f"{url}/a.txt")
        inode = download.download(f"{url}/a.txt").stat().st_ino
        assert (download.download(f"{url}/a.txt").stat().st_ino == inode) == tagged
        Path("a.txt").write_text(TEXT.swapcase(), encoding="utf-8")
        assert ids(f"{url}/a.txt") == ids("a.txt") != before
    assert ids(f"{url}/a.txt") == ids("a.txt")
    assert "an earlier download is used" in capsys.readouterr().err
    with pytest.raises(UserError, match="without a network.*--data"):
        ids(f"{url}/b.txt")


@pytest.mark.parametrize(("quota", "most"), [("50000 100000", 1), ("max 100000", 64)])
def test_only_the_allowed_cores_are_used(monkeypatch, quota, most):
    Path("cpu.max").write_text(quota)
    monkeypatch.setattr(files, "CGROUP", Path())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert files.cores() == most


def test_a_read_only_cache_serves_and_a_killed_process_leaves_no_scratch(cache, monkeypatch):
    (cache / "killed.scratch").mkdir(parents=True)
    expected = ids("a.txt", prepare_only=True)
    assert not list(cache.glob("*.scratch"))
    Path("a.txt").unlink()
    for lock in cache.glob("*.lock"):
        lock.unlink()
    before = sorted(cache.iterdir())
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions would not stop root.
    assert ids("a.txt") == expected and sorted(cache.iterdir()) == before
