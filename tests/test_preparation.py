"""Preparation that is interrupted, reads from a bad network, or happens on another machine."""

import base64
import gzip
import json
import os
import re
import shutil
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_same_run, prose, refusal, resume, serving, train

from configs.settings import Settings
from data import corpus, files
from data.messages import UserError
from data.readers import download, tables

TEXT = prose(60_000)


def ids(*names, **settings):
    tokens = corpus.prepare(Settings(data=names, vocab_size=400, **settings)).train
    return tokens.read(0, tokens.count).tolist()


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch, cache):
    monkeypatch.setattr(download, "PAUSES", [0, 0])
    Path("a.txt").write_text(TEXT, encoding="utf-8")


def server(body, allowance, ranges=True):
    """It sends `allowance(request number)` bytes of each answer, and notes where each began."""

    class Handler(BaseHTTPRequestHandler):
        starts, content = [], body

        def do_GET(self):
            start = int(re.sub(r"\D", "", self.headers["Range"] or "0")) if ranges else 0
            self.starts.append(start)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(self.content) - start))
            self.end_headers()
            self.wfile.write(self.content[start:][: allowance(len(self.starts))])

    return Handler


@pytest.mark.parametrize("ranges", [True, False])
def test_a_dropped_connection_is_taken_up_again(ranges):
    handler = server(gzip.compress(TEXT.encode()), lambda request: 700 * request, ranges)
    with serving(handler) as url:
        assert ids(f"{url}/a.txt.gz") == ids("a.txt")
    assert len(handler.starts) > 3


@pytest.mark.parametrize("changed", [False, True])
def test_a_failed_download_goes_on_from_what_arrived_unless_the_file_changed(cache, changed):
    handler = server(TEXT.encode(), lambda request: {1: 40_000, 2: 0, 3: 0, 4: 0}.get(request))
    with serving(handler) as url:
        with pytest.raises(UserError, match="cut short"):
            ids(f"{url}/a.txt")
        if changed:
            handler.content = prose(50_000, 1).encode()
            Path("a.txt").write_bytes(handler.content)
        assert ids(f"{url}/a.txt") == ids("a.txt")
    assert handler.starts.count(0) == 1 + changed and not list(cache.glob("*.partial"))


def test_a_dataset_that_fails_or_is_left_goes_on_from_its_last_rows(monkeypatch):
    import datasets

    rows = [{"text": f"row {n}"} for n in range(1500)]
    Path("set").mkdir()
    for shard in range(3):
        pq.write_table(
            pa.Table.from_pylist(rows[500 * shard :][:500]), f"set/train-{shard}.parquet"
        )
    streamed, batches = [], datasets.IterableDataset.iter

    def flaky(self, **how):
        for number, batch in enumerate(batches(self, **how)):
            if number == 2:
                raise ConnectionError
            streamed.append(len(batch))
            yield batch

    monkeypatch.setattr(datasets.IterableDataset, "iter", flaky)
    assert list(tables.dataset_rows("set", Path("kept"), split="train[:300]")) == rows[:300]
    assert list(tables.dataset_rows("set", Path("kept"), split="train")) == rows
    assert sum(streamed) == len(rows)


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
    assert json.loads(Path("run/run.json").read_text()) == json.loads(
        (here / "run.json").read_text()
    )
    assert "does not fit" in refusal(train, "a.txt", "other", "--vocab-size 500")
    for other in "b.txt", "elsewhere/a.txt":
        assert "no such file" in refusal(train, other, "other")
    monkeypatch.setenv("NANOGLU_CACHE", str(Path("copy").absolute()))
    monkeypatch.chdir("run")
    resume(".", "--steps 5")


def test_a_urls_secret_is_stored_nowhere_and_the_run_still_resumes(cache, capsys):
    with serving(server(TEXT.encode(), lambda request: None)) as url:
        flags = "--steps 2 --data", [f"{url}/a.txt?v=1&token=s3cret"]
        resume(train("a.txt", "run", *flags), "--steps 3")
        assert not [p for p in Path().rglob("*") if p.is_file() and b"s3cret" in p.read_bytes()]
        shutil.rmtree(cache)
        assert "give the whole URL again" in refusal(resume, "run", "--steps 4")
        resume(shutil.copytree("run", "twin"), *flags, "--steps 4")
    resume("run", "--steps 4")
    assert_same_run("run", "twin")


def answering(answer):
    """`answer(request, its number)` gives the status, the headers and the body."""

    class Handler(BaseHTTPRequestHandler):
        requests = []

        def do_GET(self):
            self.requests.append(self)
            status, headers, body = answer(self, len(self.requests))
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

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
@pytest.mark.parametrize("cut", [False, True])
def test_text_that_the_server_compresses_is_text(name, cut):
    packed = gzip.compress(TEXT.encode())

    def answer(request, number):
        start = int(re.sub(r"\D", "", request.headers["Range"] or "0"))
        headers = {"Content-Encoding": "gzip", "Content-Length": len(packed[start:])}
        body = packed[start:][: 2000 if cut and number == 1 else None]
        return (206 if start else 200) if start < len(packed) else 416, headers, body

    with answering(answer) as url:
        assert ids(f"{url}/{name}") == ids("a.txt")


def test_a_server_that_is_not_ready_is_asked_again_and_its_excuse_is_no_text():
    def answer(request, number):
        return (200, {}, TEXT.encode()) if number == 5 else (202, {}, b"Your file is on its way.")

    with answering(answer) as url:
        with pytest.raises(UserError, match="202"):
            ids(f"{url}/a.txt")
        assert ids(f"{url}/a.txt") == ids("a.txt")


def test_a_file_that_has_shrunk_below_what_arrived_is_fetched_afresh():
    short = prose(9000)

    def answer(request, number):
        if number <= 4:
            return 200, {"Content-Length": len(TEXT.encode())}, TEXT.encode()[:40_000]
        return (416, {}, b"") if request.headers["Range"] else (200, {}, short.encode())

    with answering(answer) as url:
        with pytest.raises(UserError, match="cut short"):
            ids(f"{url}/a.txt")
        Path("a.txt").write_text(short, encoding="utf-8")
        assert ids(f"{url}/a.txt") == ids("a.txt")


@pytest.mark.parametrize(("quota", "most"), [("50000 100000", 1), ("max 100000", 64)])
def test_only_the_allowed_cores_are_used(monkeypatch, quota, most):
    Path("cpu.max").write_text(quota)
    monkeypatch.setattr(files, "CGROUP", Path())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert files.cores() == most
