"""A long download or stream outlasts its server's troubles, and loses nothing that it has read."""

import io
import json
import os
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, TINY, finish, prose, start, torchrun
from test_chat import chatty, talks  # noqa: F401
from test_preparation import answering

from data.readers import download, patience
from runtime.store.checkpoint import Checkpoint
from runtime.store.lineage import corpus_of

BODY = prose(9000).encode()


def rest_of(request, body, tag):
    """The status, the headers and the body of a server that takes ranges."""
    if request.headers["If-Range"] != tag:
        return 200, {"ETag": tag, "Content-Length": len(body)}, body
    first = int(request.headers["Range"].removeprefix("bytes=").rstrip("-"))
    part = {"Content-Range": f"bytes {first}-{len(body) - 1}/{len(body)}"}
    return 206, part | {"ETag": tag, "Content-Length": len(body) - first}, body[first:]


def test_a_download_goes_on_from_each_cut_through_minutes_of_503(cache, monkeypatch):
    pauses, sent = [], []
    monkeypatch.setattr(patience, "sleep", pauses.append)

    def answer(request, number):
        if number % 16:
            return 502 + number % 2, {}, b"Busy"
        status, headers, body = rest_of(request, BODY, "one")
        sent.append(body[:4000])
        return status, headers, sent[-1]

    with answering(answer) as url:
        assert download.download(f"{url}/a.txt").read_bytes() == BODY == b"".join(sent)
    assert sum(pauses[:15]) > 240


@pytest.mark.parametrize("obeys", [True, False])
def test_a_file_that_changes_during_a_cut_is_not_spliced(cache, obeys, no_pauses):
    def answer(request, number):
        if number == 1:
            return 200, {"ETag": "one", "Content-Length": len(BODY)}, BODY[:4000]
        status, headers, body = rest_of(request, BODY.upper(), "two" if obeys else "one")
        return status, headers | {"ETag": "two"}, body

    with answering(answer) as url:
        assert download.download(f"{url}/a.txt").read_bytes() == BODY.upper()


STREAM = """
import json, datasets, huggingface_hub.utils._http as http
from data.readers import patience, tables
patience.FIRST_PAUSE = 0
http.time.sleep = lambda seconds: None
print(json.dumps([row["text"] for row in tables.dataset_rows("a/b", "", "train")]))
"""


@pytest.mark.slow
def test_a_hub_stream_goes_on_from_its_row_after_503(tmp_path):
    rows, shards, reads = [f"row {n}" for n in range(2100)], {}, []
    for number in range(3):
        table = pa.table({"text": rows[700 * number : 700 * (number + 1)]})
        pq.write_table(table, file := io.BytesIO(), row_group_size=300)
        shards[f"train-{number}.parquet"] = file.getvalue()
    files = [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in shards.items()]
    info = {"id": "a/b", "sha": "c" * 40, "siblings": [{"rfilename": name} for name in shards]}

    def answer(request, number):
        path = request.path.partition("?")[0]
        if (name := path.rpartition("/")[2]) in shards and "/resolve/" in path:
            reads.append(name)
            if name == "train-2.parquet" and reads.count(name) < 40:
                return 503, {}, b"Busy"
            first, _, last = (request.headers["Range"] or "bytes=0-")[6:].partition("-")
            return 200, {}, shards[name][int(first) : int(last) + 1 if last else None]
        if "/paths-info/" in path:
            return 200, {}, b"[]"
        if path.endswith(f"/tree/{info['sha']}"):
            return 200, {}, json.dumps(files).encode()
        if path.startswith("/api/datasets/a/b") and "/tree/" not in path:
            return 200, {}, json.dumps(info).encode()
        return 404, {"X-Error-Code": "EntryNotFound"}, b""

    with answering(answer) as url:
        variables = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
        out, err = finish(start(["-c", STREAM], env=variables))
    assert json.loads(out) == rows and "trying again" in err
    assert "train-0.parquet" not in reads[reads.index("train-2.parquet") :]


@pytest.mark.slow
@pytest.mark.parametrize("status", [200, 404])
def test_two_processes_fetch_and_prepare_once_and_fail_together(cache, status):
    asked = []

    def answer(request, number):
        asked.append(number)
        return status, {}, BODY

    with answering(answer) as url:
        job = start(torchrun(), ROOT / "train.py", TINY, f"--steps 1 --out run --data {url}/a.txt")
        _, err = finish(job, succeeds=status == 200)
    assert asked == [1] and ("404" in err or len([*cache.glob("*.tokens")]) == 2)
    assert os.path.exists("run") == (status == 200)


def test_a_corpus_reaches_another_process_whole(trained, chatty):  # noqa: F811
    for run in trained, chatty:
        ours = corpus_of(Checkpoint.open(run))
        expected = ours.train.batch(1, 4, 32, 0)
        theirs = pickle.loads(pickle.dumps(ours))
        assert (theirs.train.batch(1, 4, 32, 0) == expected).all() and theirs.texts == ours.texts
        assert theirs.tokenizer.encode("A heron") == ours.tokenizer.encode("A heron")
