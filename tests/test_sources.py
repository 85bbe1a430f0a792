import bz2
import csv
import functools
import gzip
import io
import json
import lzma
import random
import shutil
import socket
import sys
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, finish, free_port, serving, start
from hypothesis import given
from hypothesis import strategies as st

from common.files import PAGE
from common.messages import UserError
from configs.settings import Settings
from data.readers import download, sources, tables
from data.readers.separated import Csv
from runtime.store.earlier.reading import reader_of

if sys.version_info < (3, 14):
    from backports import zstd
else:
    from compression import zstd

ROWS = ["NA", "007", "null", 'She said, "no; never".', "two\nlines", "2024-01-02", "café 🙂"]


def documents(*names, field=None, rules=sources.Reader.rules, **how):
    found, reader = [], reader_of(rules, Settings(text_field=field, **how))
    reader.check(named := reader.find(map(str, names)))
    for starts, chunk in (chunk for source in named for chunk in reader.read(source)):
        found += [""] * starts
        found[-1] += chunk.decode()
    return [document for document in found if document]


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def as_csv(header=("id", "text"), separator=",", rows=ROWS):
    file = io.StringIO()
    body = ([i, row][-len(header) :] for i, row in enumerate(rows))
    csv.writer(file, delimiter=separator, lineterminator="\n").writerows([header, *body])
    return file.getvalue()


JSONL = "".join(json.dumps({"id": i, "text": row}) + "\n" for i, row in enumerate(ROWS))
TABLES = {
    "clean.csv": as_csv(),
    "semicolons.csv": as_csv(separator=";"),
    "tabs.csv": as_csv(separator="\t"),
    "clean.tsv": as_csv(separator="\t"),
    "UPPER.CSV": as_csv(("ID", " Text ")),
    "one-column.csv": as_csv(["text"]),
    "one-column-semicolons.csv": as_csv(["text"], ";"),
    "only-text-column.csv": as_csv(("id", "body")),
    "title.csv": "Export, May 2024\n\n" + as_csv(separator=";"),
    "padded-title.csv": "Export,\n,\n" + as_csv(),
    "title-and-other-name.csv": "Export\n" + as_csv(("id", "body")),
    "two-rows.csv": "Ids,,,Words\na,b,c,body\n"
    + "".join(
        f"1,2,3,{line}\n"
        for line in ["NA", "007", "null", '"She said, ""no; never""."', '"two\nlines"', *ROWS[5:]]
    ),
    "excel.csv": "sep=;\n" + as_csv(separator=";"),
    "empty-rows.csv": "\n" + as_csv().replace("NA\n", "NA\n\n,\n9, \n") + "\n\n",
    "clean.jsonl": JSONL,
    "case.jsonl": JSONL.replace('"text"', '"TEXT"', 3),
    "empty-rows.jsonl": '\n{"text": null}\n{}\nnull\n' + JSONL + '\n{"text": ""}',
    "lines.json": JSONL,
    "array.json": json.dumps([{"n": 1, "body": row} for row in ROWS], indent=2),
    "nested.json": json.dumps({"version": "v1", "data": [{"id": "a1", "text": r} for r in ROWS]}),
    "labels.jsonl": "".join(json.dumps({"mood": "good", "at": "9:30", "b": r}) for r in ROWS),
    "no-header.csv": as_csv().partition("\n")[2],
    "strings.json": json.dumps(ROWS),
}
SAVINGS = {
    "plain": lambda name, text: save(name, text),
    "bom-crlf": lambda name, text: save(name, "\ufeff" + text.replace("\n", "\r\n")),
    "gzip": lambda name, text: save(name + ".gz", gzip.compress(text.encode())),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", TABLES)
def test_tables_give_the_same_documents_however_they_are_saved(name, saving):
    assert documents(SAVINGS[saving](name, TABLES[name])) == ROWS


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_text_file_of_any_extension_is_one_document(saving):
    text = "  one\n\n\ttwo \n" * 100_000
    assert documents(SAVINGS[saving]("b[1].weird", text)) == [text]


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0")), max_size=8),
    st.sampled_from(",;\t"),
)
def test_any_cells_come_back_from_csv_and_json(rows, separator):
    table = io.StringIO(as_csv(separator=separator, rows=rows))
    assert [row["text"] for row in Csv(table, ",", None).rows()] == rows
    array = io.StringIO(json.dumps([{"text": row} for row in rows]))
    assert [row["text"] for row in tables.json_rows(array)] == rows


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "title,body\nOne,Two\n", "'title', 'body' with --text-field"),
        ("a.csv", "Export\n" + as_csv(["text"]), "row 2 looks like the header"),
        ("a.csv", "Export, May\n" + as_csv(), "row 2 looks like the header"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "badly quoted"),
        ("a.jsonl", "Export\n" + JSONL, "row 1 is not valid JSON: 'Export'"),
        ("a.jsonl", JSONL + '{"text": "cut', "row 8 is not valid JSON"),
        ("a.jsonl", JSONL + '{"text": {"en": "a"}}', "row 8 has a dict"),
        ("a.jsonl", '{"text": [5, 9, 2]}\n' * 3, "token ids"),
        ("a.csv", 'text\n"[5, 9]"\n"[1]"', "token ids"),
        ("a.jsonl", '{"id": "a1", "input_ids": [5, 9, 2]}\n' * 3, "cannot tell"),
        (
            "a.jsonl",
            JSONL + '{"body": "Some words."}\n' * 60,
            "60 of 67 rows have their text under 'body'",
        ),
        ("a.jsonl", JSONL + '{"body": "Some words."}\n' * 6000, "under 'body'"),
        ("a.txt", "él ".encode() * 9000 + b"\xc3", "mend or delete"),
        ("a.txt", "él ".encode() * 9000 + b"le\xc3n", "byte 36,002, after"),
        ("a.txt.gz", gzip.compress("é è le".encode() + b"\xc3n", mtime=0), "mend or delete that"),
        ("a.jsonl", JSONL + '["a", "b"]', "row 8 is an array"),
        ("a.jsonl", '["a", "b"]\n["c", "d"]', "row 1 is an array"),
        ("a.json", '[{"text": "a"}, ["b"]]', "row 2 is an array"),
        ("a.json", '[{"text": "a"}, {"text": "b"},', "cut off after row 2"),
        ("a.json", '[{"text": "a"}, {"text": "b', "row 2 is not valid JSON"),
        ("a.jsonl", JSONL + '{"a":' * 9999, "row 8 is nested too deep"),
        ("a.jsonl", '{"id": "talk_1", "date": "3 May 2024", "label": "yes"}\n' * 3, "cannot tell"),
        ("a.jsonl", '{"title": "A b", "meta": {"body": "C d"}}\n', "'title', 'meta.body'"),
        ("a.json", json.dumps({"text": "About", "rows": [{"text": "A b c"}] * 20}), "'rows.text'"),
        (
            "a.csv",
            "0,One day it rained.,We stayed in.\n1,Next.,Out.\n",
            "2 ('One day it rained.'), 3 (",
        ),
        ("a.csv", "Emma\nOlivia\n", "as in --text-field 1"),
        ("a.csv", "It rained all day long.\nWell, we left.\n", "--split-on"),
        ("a.txt", "late " * 9999 + "\0", "NUL"),
        ("a.jsonl", '{"text": "a\\u0000"}', "NUL"),
        ("a.jsonl", '{"prompt": "a", "completion": "b\\u0000"}', "NUL"),
        ("a.txt", "One two".encode("utf-16-be"), "--encoding utf-16-be"),
        ("a.txt", "Раз два".encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.xlsx", b"PK\3\4", "spreadsheet; save it as CSV"),
        ("a.csv", b"PK\3\4 xl/", "spreadsheet"),
        ("a.docx", b"PK\3\4", "Word"),
        ("a.txt", "%PDF-1.4", "PDF"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.txt.gz", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.txt.zst", zstd.compress(random.Random(0).randbytes(9999).hex().encode())[:-9], "ended"),
        ("a.zip", "text", "not a zip"),
        ("a.txt", "Käfer".encode("latin-1"), "--encoding"),
        ("a.csv", as_csv().encode("utf-16"), "--encoding"),
        ("a.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], "ended before"),
        ("a.parquet", "text", "cannot read it"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_file_is_named_with_the_cause(name, content, cause):
    with pytest.raises(UserError) as caught:
        documents(save(name, content))
    assert name in str(caught.value) and cause in str(caught.value)


def test_text_field_picks_the_column():
    save("a.csv", "title,Body\nOne,Two\n")
    assert documents("a.csv", field="body") == ["Two"]
    with pytest.raises(UserError, match="no column is called 'nope'"):
        documents("a.csv", field="nope")


def test_a_cell_that_says_text_is_no_header():
    assert documents(save("a.csv", "id,body\n1,prose\n2,text\n")) == ["prose", "text"]


def test_a_tsv_that_quotes_nothing_keeps_its_quotes():
    assert documents(save("a.tsv", 'id\ttext\n1\t"No," he said\n')) == ['"No," he said']


def test_a_key_first_seen_late_in_a_large_jsonl_is_harmless():
    save("a.jsonl", '{"text": "some early row"}\n' * 50_000 + '{"text": "late", "new": 1}\n')
    assert documents("a.jsonl") == ["some early row"] * 50_000 + ["late"]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_row_past_the_limit_is_refused(name, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROW", 1000)
    with pytest.raises(UserError, match="over 1,000 characters"):
        documents(save(name, "text\n" * name.endswith("csv") + '"' + "x" * 3_000_000 + '"'))


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_encoding_reads_other_encodings(encoding):
    save("folder/a.txt", "Käfer\r\n".encode(encoding))
    assert documents("folder", encoding=encoding) == ["Käfer\n"]


def test_folders_and_globs_are_sorted_and_leave_out_hidden_and_binary_files():
    for name in "d/b.txt", "d/a/z.md", "d/.secret", "d/.git/config":
        save(name, name)
    save("d/image.png", b"\x89PNG\0\0")
    Path("d/loop").symlink_to(".")
    assert documents("d") == ["d/a/z.md", "d/b.txt"]
    (reader := sources.Reader(Settings())).find(["d"])
    assert set(sum(reader.left_out.values(), [])) == {".secret", ".git", "image.png", "loop"}
    assert documents("d/*.txt", "d/b.txt") == ["d/b.txt"]


def test_a_missing_file_or_empty_folder_is_named():
    Path("empty").mkdir()
    for name in "empty", "empty/typo", "nowhere/a.txt", "*.nothing":
        with pytest.raises(UserError, match=name.strip("*")):
            documents(name)


def test_parquet_and_dataset_folders_are_read_without_the_network(monkeypatch):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a, **k: attempts.append(a) or [])
    pq.write_table(pa.table({"n": range(8), "Text": [*ROWS, None]}), "b[1].parquet")
    assert documents("b[1].parquet") == ROWS

    files = [{"split": split, "path": f"{split}.parquet"} for split in ("train", "test")]
    card = json.dumps({"configs": [{"config_name": "small", "data_files": files}]})
    save("set/README.md", f"---\n{card}\n---\n")
    for split in "train", "test":
        pq.write_table(pa.table({"text": [split]}), f"set/{split}.parquet")
    assert documents("hf:set") == ["train"]
    assert documents("hf:set:small:test") == documents("hf:set::test") == ["test"]
    pq.write_table(pa.table({"text": ROWS}), "set/train.parquet")
    assert documents("hf:set::train[1:3]") == ROWS[1:3]
    with pytest.raises(UserError, match="nope"):
        documents("hf:set:small:nope")
    assert attempts == []


def test_urls_are_read_like_files():
    save("a.jsonl.gz", gzip.compress(JSONL.encode()))
    pq.write_table(pa.table({"text": ROWS}), "a.parquet")
    with serving(functools.partial(SimpleHTTPRequestHandler, directory=Path.cwd())) as url:
        assert documents(f"{url}/a.jsonl.gz?download=1") == documents(f"{url}/a.parquet") == ROWS
        shutil.make_archive("ü b", "zip", base_dir="a.parquet")
        assert documents(f"{url}/ü b.zip") == documents(f"{url}/%C3%BC%20b.zip") == ROWS
        with pytest.raises(UserError, match="a web page"):
            documents(f"{url}/" + save("page.txt", "\n<!DOCTYPE html><html>"))
        with pytest.raises(UserError, match="404"):
            documents(f"{url}/missing.txt")


def test_a_refusing_silent_or_dropping_server_gets_a_message(monkeypatch, no_pauses):
    class Dropping(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 999\r\n\r\nsome")

    with serving(Dropping) as url, pytest.raises(UserError, match="IncompleteRead"):
        documents(f"{url}/a.txt")
    with pytest.raises(UserError, match="refused"):
        documents(f"http://127.0.0.1:{free_port()}/a.txt")
    monkeypatch.setattr(download, "TIMEOUT", 0.1)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(UserError, match="timed out"),
    ):
        documents(f"http://127.0.0.1:{silent.getsockname()[1]}/a.txt")


@pytest.mark.slow
def test_an_unreachable_hub_gets_a_message():
    with serving(functools.partial(SimpleHTTPRequestHandler, directory=Path.cwd())) as url:
        process = start(ROOT / "train.py", "--data someone/stories", env={"HF_ENDPOINT": url})
        _, err = finish(process, succeeds=False)
    assert "error: someone/stories: cannot read it as a dataset" in err and "Traceback" not in err


@pytest.mark.parametrize("header", ["", "What did you think?,#\n"])
def test_a_column_is_chosen_by_number_and_no_row_is_lost(header):
    save("a.csv", header + "It rained all day.,1\nWe stayed in; so did they.,2\n")
    assert documents("a.csv", field="1") == ["It rained all day.", "We stayed in; so did they."]
    save("names.csv", "Emma\nOlivia\n")
    assert documents("names.csv", field="1") == ["Emma", *documents("names.csv", field="Emma")]


def test_a_dotted_path_goes_through_lists():
    row = {"about": "Hi there", "Data": [{"parts": [{"a.b": "one"}, {"a.b": ["two", None]}]}]}
    assert documents(save("a.json", json.dumps(row)), field="data.parts.a.b") == ["one", "two"]


@pytest.mark.parametrize(("suffix", "library"), [("bz2", bz2), ("XZ", lzma), ("zst", zstd)])
def test_every_compression_gives_the_same_rows_across_frames(suffix, library):
    halves = library.compress(JSONL[:50].encode()) + library.compress(JSONL[50:].encode())
    assert documents(Path(save(f"d/a.jsonl.{suffix}", halves)).parent) == ROWS


@pytest.mark.parametrize("form", ["folder", "zip", "tar", "gztar", "xztar"])
def test_a_project_gives_its_text_whether_it_is_a_folder_or_an_archive(form):
    notebook = {"cells": [{"source": ["a\n", "b"], "outputs": ["AAAA"]}, {"source": "c"}]}
    plain = {
        "p/a.js": "let a = 1;\n" * 99,
        "p/package.json": '{"name": "pond", "description": "A small pond."}',
        "p/sub/b.md": "a b,c d\ne f,g h\n",
        "p/tsconfig.json": "// a comment\n{}",
    }
    unwanted = {
        "p/.git/x": "x",
        "p/big.txt": "version https://git-lfs.github.com/spec/v1\n",
        "p/logo.png": b"\x89PNG\0",
        "p/runs/one/run.json": "{}",
        "p/runs/one/config.toml": "x",
    }
    tables = {"p/x.ipynb": json.dumps(notebook), "p/z.jsonl.gz": gzip.compress(JSONL.encode())}
    for name, content in (plain | unwanted | tables).items():
        save(name, content)
    source = "p" if form == "folder" else shutil.make_archive("a", form, base_dir="p")
    assert documents(source) == [*plain.values(), "a\nb\n\nc", *ROWS]


def test_a_folder_of_tables_in_doubt_is_refused_even_beside_a_script():
    save("d/prepare.py", "pass")
    save("d/a.json", json.dumps([{"title": f"A b {n}", "body": f"C d {n}"} for n in "xyz"]))
    with pytest.raises(UserError, match="--text-field"):
        documents("d")


def test_a_wildcard_passes_over_runs():
    for name in "a.py", "runs/x/model.py", "runs/x/run.json", "runs/x/config.toml":
        save(name, name)
    assert documents("**/*.py") == ["a.py"] and documents("runs/x/*.py") == ["runs/x/model.py"]


def test_a_saved_dataset_gives_its_train_split():
    from datasets import Dataset, DatasetDict

    splits = {
        "train": Dataset.from_dict({"text": ROWS}),
        "test": Dataset.from_dict({"text": ["t"]}),
    }
    DatasetDict(splits).save_to_disk("saved")
    assert documents("saved") == documents("saved/train") == documents("hf:saved") == ROWS
    assert documents("saved/test") == documents("hf:saved::test") == ["t"]


def test_a_drive_letter_and_a_slice_keep_their_colons():
    assert sources.dataset_parts(r"hf:C:\data::train[:10]") == [r"C:\data", "", "train[:10]"]


@given(st.lists(st.text("ab\n", max_size=5)), st.sampled_from(["\n", "ab", "\n\n"]), st.booleans())
def test_splitting_does_not_depend_on_where_the_blocks_end(blocks, marker, long):
    blocks = ["x" * 200_000, *blocks] if long else blocks
    found = []
    for starts, chunk in sources.Reader(Settings(split_on=marker)).documents(blocks):
        found += [""] * starts
        found[-1] += chunk.decode()
    assert found == [part.strip("\n") for part in "".join(blocks).split(marker) if part.strip()]


def test_a_list_of_lines_or_of_parts_is_one_document():
    parts = ["So ", {"type": "bold", "text": "it"}, " goes."]
    rows = [{"id": 1, "b": ["One line", "and more"]}, {"b": ["a\n", "b"]}, {"b": parts}]
    expected = ["One line\nand more", "a\nb", "So it goes."]
    assert documents(save("a.json", json.dumps(rows))) == expected
    assert documents(save("b.json", json.dumps({"all": rows})), field="all.b") == expected
    assert documents(save("c.json", json.dumps(rows[:1])), rules=3) == ["One line", "and more"]


def test_text_field_is_refused_where_no_table_would_use_it():
    with pytest.raises(UserError, match=r"rows would be read as plain text.*\.jsonl"):
        documents(Path(save("d/rows", JSONL)).parent, field="text")


def test_a_marker_that_begins_documents_can_be_kept():
    save("a.abc", "X:1\nab\n\nX:2\ncd\n")
    assert documents("a.abc", split_on="X:", keep_marker=True) == ["X:1\nab", "X:2\ncd"]


def test_endoftext_ends_a_document_except_in_earlier_runs():
    save("a.txt", stories := "One.\n<|endoftext|>\nTwo.<|endoftext|>\n")
    save("a.jsonl", json.dumps({"text": stories}))
    assert documents("a.txt") == documents("a.jsonl") == ["One.", "Two."]
    assert documents("a.txt", rules=3) == [stories]


def test_a_page_of_explain_is_no_text():
    save("d/page.html", PAGE + "<p>Words")
    assert documents(Path(save("d/a.txt", "Text")).parent) == ["Text"]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("header", [("id", "text"), ("id", "body"), ("body",)])
def test_separators_inside_cells_of_many_lines_mislead_nothing(header, separator):
    rows = [f"f({n}, 1);\n" + "\tgo(a, b);\n" * 12 + "end of it." for n in range(9)]
    name = "a.tsv" if separator == "\t" else "a.csv"
    assert documents(save(name, as_csv(header, separator, rows))) == rows


def test_a_first_row_that_may_be_data_is_never_dropped_unasked():
    save("a.csv", "Thanks a lot\nIt rained all day.\nWe stayed in.\n")
    assert documents("a.csv", field="1")[0] == "Thanks a lot"
    with pytest.raises(UserError, match="whether its first line is a header"):
        documents("a.csv")


def test_an_earlier_runs_tables_are_read_as_its_release_guessed():
    save("d/a.csv", "review\nGood\nBad\n")
    save("d/b.jsonl", '{"id": "doc-dog", "body": "A dog."}\n{"id": "doc-cat", "body": "A cat."}')
    assert documents("d", rules=2) == ["Good", "Bad", "A dog.", "A cat."]
