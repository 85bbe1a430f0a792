import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from helpers import ROOT, finish, prose, start
from hypothesis import given
from hypothesis import strategies as st

from configs.settings import Settings
from data import corpus, holdout, text
from data.batches import Tokens, shuffle
from data.gathering import gather
from data.readers import sources
from data.tokenizer import OwnTokenizer

PLAIN = {"vocab_size": 400, "hold_out": "by-position"}  # test_held_out.py has the other split.


def prepare(*names, **settings):
    return corpus.prepare(Settings(data=tuple(map(str, names)), **PLAIN | settings))


def decoded(prepared, part):
    tokens, decode = getattr(prepared, part), prepared.tokenizer.decoder()
    found = []
    for token in tokens.read(0, tokens.count).tolist():
        found += [""] * (token == prepared.tokenizer.bos)
        found[-1] += decode(token)
    return found


def write(name, content):
    Path(name).write_text(content, encoding="utf-8")
    return name


def write_rows(name, rows):
    return write(name, "".join(json.dumps({"text": row}) + "\n" for row in rows))


def test_a_single_document_holds_out_its_last_tenth():
    content = prose(30_000).replace("é", "e")
    prepared, cut = prepare(write("a.txt", content)), int(len(content) * 0.9)
    assert (decoded(prepared, "train"), decoded(prepared, "val")) == (
        [content[:cut]],
        [content[cut:]],
    )


def test_the_tokens_are_those_of_the_uncut_text():
    prepared = prepare(write("a.txt", prose(50_000).replace("\n", "\n    ")))
    whole = prepared.tokenizer.encode(decoded(prepared, "train")[0])
    assert prepared.train.read(1, prepared.train.count - 1).tolist() == whole


@pytest.mark.parametrize("gap", [" ", ""])
def test_a_200_kb_line_is_learned_and_kept_whole(gap):
    content = gap.join(prose(250_000).split())
    prepared = prepare(write("a.txt", content))
    assert "".join(decoded(prepared, "train") + decoded(prepared, "val")) == content
    assert prepared.train.count < len(content) / 2


def test_forty_short_rows_hold_out_whole_rows_from_across_the_file():
    rows = [f"Row {i:02} says something short." for i in range(40)]
    prepared = prepare(write_rows("a.jsonl", rows))
    held = decoded(prepared, "val")
    assert sorted(held + decoded(prepared, "train")) == rows
    assert len(held) == 4 and held[0] < rows[10] and held[-1] > rows[25]


def test_very_uneven_files_each_give_a_tenth():
    sizes = [200, 100_000, 3000]
    prepared = prepare(*(write(f"{i}.txt", prose(size, i)) for i, size in enumerate(sizes)))
    assert [len(part) for part in decoded(prepared, "val")] == pytest.approx(
        [n / 10 for n in sizes], rel=0.3
    )


def test_caps_and_skipped_rows_are_reported():
    write_rows("a.jsonl", ["", None, " ", *prose(90_000).splitlines()])
    prepared = prepare("a.jsonl", max_bytes=50_000, val_bytes=1000)
    assert prepared.train.text.size + prepared.val.text.size == 50_000
    assert 800 < prepared.val.text.size <= 1000
    skipped, stopped, capped, _overlap = prepared.notes
    assert (
        skipped == "skipped 3 empty documents" and "--max-bytes" in stopped and "capped" in capped
    )


def test_val_data_is_never_trained_on_even_inside_the_data_folder():
    Path("d").mkdir()
    write("d/a.txt", prose(5000))
    prepared = prepare("d", val_data=(write("d/b.txt", "zqzq " * 999),))
    assert (decoded(prepared, "train"), decoded(prepared, "val")) == (
        [prose(5000)],
        ["zqzq " * 999],
    )
    assert not any("zq" in piece for piece in prepared.tokenizer.pieces)
    assert "all of --data" in prepare("d/a.txt", val_data=("d/a.txt",)).notes[0]


def test_the_tokenizers_sample_is_bounded_and_reaches_the_end():
    Path("a").write_bytes(b"early " * 500_000 + b"late " * 100_000)
    sample = "".join(text.spread_sample(Path("a"), 100_000))
    assert len(sample) <= 104_000 and "late" in sample


def test_one_changed_byte_rebuilds_the_tokens_and_no_change_reads_nothing(cache, monkeypatch):
    now = time.time
    monkeypatch.setattr("time.time", lambda: now() + 10)  # the file is not brand new
    path = Path(write("a.txt", prose(5000)))
    first, stamp = decoded(prepare(path), "train"), path.stat()
    with monkeypatch.context() as patch:
        patch.delattr(sources.Reader, "read")
        assert decoded(prepare(path), "train") == first
    path.write_bytes(b"#" + path.read_bytes()[1:])
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert decoded(prepare(path), "train") == ["#" + first[0][1:]]


def test_the_cache_is_keyed_by_content_and_settings(cache):
    prepare(write("a.txt", prose(5000)))
    prepare(write("copy.txt", "\ufeff" + prose(5000).replace("\n", "\r\n")))
    assert len(list(cache.glob("*.tokens"))) == 2
    assert prepare("a.txt", vocab_size=350).tokenizer.size == 350


def test_a_failed_preparation_leaves_no_token_file(cache, monkeypatch):
    monkeypatch.setattr(OwnTokenizer, "encode_passages", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        prepare(write("a.txt", prose(5000)))
    assert not list(cache.glob("*.tokens")) and not list(cache.glob("*.scratch"))


@pytest.mark.slow
def test_processes_that_prepare_at_once_get_the_same_tokens(cache):
    path = write("a.txt", prose(600_000))
    code = (
        "from configs.settings import *; from data.corpus import *; "
        "tokens = prepare(Settings(data=('a.txt',))).train; "
        "print(tokens.read(0, tokens.count).sum())"
    )
    processes = [start("-c", [code], env={"PYTHONPATH": str(ROOT)}) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        sums = {int(out) for out, _ in pool.map(finish, processes)}
    tokens = prepare(path, vocab_size=Settings.vocab_size, hold_out="by-content").train
    assert sums == {tokens.read(0, tokens.count).sum()}


def test_ids_above_65535_read_back():
    class Wide(OwnTokenizer):
        def encode_passages(self, texts):
            return [[70_000] * len(text) for text in texts]

    tokenizer = Wide(OwnTokenizer.train(["wide"], 300).model)
    tokenizer.size = 70_001
    prepared = corpus.prepare(Settings(data=(write("a.txt", "0123456789"),)), tokenizer)
    assert prepared.train.read(1, 9).tolist() == [70_000] * 9


@given(st.integers(1, 300), st.integers(0, 99))
def test_shuffle_is_a_permutation(size, seed):
    assert sorted(shuffle(i, size, random.Random(seed)) for i in range(size)) == list(range(size))


def test_each_pass_has_every_token_once_in_a_new_order():
    np.arange(1000, dtype="<u2").tofile("ids")
    tokens = Tokens(Path("ids"), 1000, text.Text())
    first, second = tokens.batch(1, 100, 10, seed=0), tokens.batch(2, 100, 10, seed=0)
    assert sorted(first[1].flat) == sorted(second[1].flat) == list(range(1000))
    assert ((first[1] - first[0]) % 1000 == 1).all() and (np.diff(first) % 1000 == 1).all()
    assert (first != second).any() and (first != tokens.batch(1, 100, 10, seed=1)).any()
    assert (tokens.batch(3, 20, 10, seed=0) == first[:, 40:60]).all()
    assert len(set(np.diff(first[0, :, 0]) % 1000)) > 40


def unique(size, seed):
    rng = random.Random(seed)
    return " ".join(rng.randbytes(3).hex() for _ in range(size // 7))


def test_notes_name_unread_sources_and_surrogates():
    write("a.txt", "".join(f"{unique(40, n)}\n<|endoftext|>\n" for n in range(40)))
    notes = prepare("a.txt", write("b.txt", "unread"), max_bytes=999).notes
    assert notes[0].endswith("b.txt")
    split = prepare("a.txt", val_bytes=0)
    assert decoded(split, "train") == [unique(40, n) for n in range(40)] and not split.notes
    halved = prepare(write_rows("c.jsonl", ["a\ud83d b", "c"]), val_bytes=0)
    assert decoded(halved, "train") == ["a\ufffd b", "c"] and "1 lone" in halved.notes[0]


def test_chars_gives_every_character_one_token():
    content = prose(9000) + "\t木ß🙂" + prose(9000, 1)
    prepared = prepare(write("a.txt", content), tokenizer="chars", val_bytes=0)
    assert decoded(prepared, "train") == [content] and prepared.train.count == len(content) + 1


@given(
    st.lists(st.text("aé🙂 \n", max_size=60).map("x".__add__), min_size=2, max_size=30),
    st.sampled_from([1, 1, 400]),
    st.integers(1, 9999),
    st.sampled_from([holdout.by_content, holdout.by_position]),
)
def test_a_split_loses_nothing_and_keeps_to_its_cap(rows, repeats, cap, choose):
    rows[0] *= repeats
    with TemporaryDirectory() as name:
        kept, held = Path(name, "kept"), Path(name, "held")
        source = write_rows(Path(name, "a.jsonl"), rows)
        gathered = gather(sources.Reader(Settings()), [source], None, Path(name, "raw"))
        holdout.split(gathered, choose(gathered, cap)[0], kept, held, choose is holdout.by_content)
        parts = [
            part.decode() for path in (kept, held) for part in path.read_bytes().split(b"\xff")
        ]
        assert text.describe(held).size <= cap + 3  # A cut moves to the end of its character.
    assert sorted("".join(parts)) == sorted("".join(rows))
