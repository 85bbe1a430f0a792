"""What is read is what was meant, no secret is kept, and nothing hangs or is left lying about."""

import errno
import fcntl
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import numpy as np
import psutil
import pytest
import tokenizers
from helpers import (
    ROOT,
    TINY,
    column,
    ctrl_c,
    finish,
    prose,
    refusal,
    resume,
    start,
    torchrun,
    train,
    wait_for_step,
    words,
)
from test_preparation import answering, ids
from test_sources import documents, save
from transformers import AutoTokenizer

import compare
import export
import nanoglu
import sample
from common.files import replacing
from common.messages import UserError
from common.urls import hide_secrets, with_secrets
from configs.settings import Settings
from data import hub
from data.borrowing import borrow
from data.corpus import prepare
from data.readers import download, finding
from data.readers.sources import Reader
from runtime.generation import encode_prompt
from runtime.store.folder import saved_step
from runtime.store.tensors import read_metadata

ROWS = [f"Row {n} says something." for n in range(120)]


@pytest.mark.parametrize(
    "changes", [{20: '"So it begins', 80: 'and so it ends"'}, {90: '"Hi" I said'}, {99: '"Open'}]
)
def test_a_tsv_that_quotes_nothing_has_a_row_for_each_line(changes):
    rows = [changes.get(number, row) for number, row in enumerate(ROWS)]
    table = "id\ttext\tvotes\n" + "".join(f"{n}\t{row}\t3\n" for n, row in enumerate(rows))
    assert documents(save("a.tsv", table)) == rows


def test_a_badly_quoted_csv_names_its_line():
    table = "id,text\n" + "".join(f"{n},{row}\n" for n, row in enumerate(ROWS)) + '7,"Hi" I said\n'
    with pytest.raises(UserError, match="at line 122"):
        documents(save("a.csv", table))


def test_a_table_in_a_folder_is_read_or_refused_as_it_is_alone():
    save("d/notes.txt", prose(9000))
    save("d/sherlock.json", json.dumps([{"body": row} for row in ROWS[:1]]))
    assert documents("d")[1:] == documents("d/sherlock.json") == ROWS[:1]
    save("d/two.jsonl", "\n".join(json.dumps({"title": row, "body": row}) for row in ROWS))
    with pytest.raises(UserError, match="two.jsonl: cannot tell which.*prompt and completion"):
        documents("d")


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("train.jsonl Valid.jsonl test.jsonl", "Valid.jsonl test.jsonl"),
        ("wiki.train.raw wiki.test.raw", "wiki.test.raw"),
        ("train-00-of-04.parquet validation-00-of-01.parquet", "validation-00-of-01.parquet"),
        ("train/1.txt test/7.txt", "test/7.txt"),
        ("train.py test.py test_model.py eval.py contest.txt a-test.txt", ""),
        ("test.txt", ""),
    ],
)
def test_which_files_are_a_test_split(names, splits):
    assert finding.test_splits([*map(Path, names.split())]) == {*map(Path, splits.split())}


@pytest.mark.parametrize("keys", [("prompt", "answer"), ("Input", "Output")])
def test_other_names_for_a_question_and_its_answer(keys):
    def rows(names):
        return "\n".join(json.dumps(dict(zip(names, [row, "Yes"], strict=True))) for row in ROWS)

    expected = documents(save("a.jsonl", rows(["prompt", "completion"])))
    assert documents(save("b.jsonl", rows(keys))) == expected and expected[0].startswith("\0user")
    table = ",".join(keys) + "\n" + "".join(f"{row},Yes\n" for row in ROWS)
    assert documents(save("c.csv", table)) == expected


def test_choosing_a_column_reads_no_more_than_its_share_of_huge_rows(monkeypatch):
    monkeypatch.setattr(Reader, "head_size", 300)
    save("a.jsonl", "".join(json.dumps({"body": row}) + "\n" for row in ROWS) + "{ broken")
    reader = Reader(Settings())
    assert next(reader.read(*reader.find(["a.jsonl"]))) == (True, ROWS[0].encode())


def word_tokenizer(template=None):
    known = ["<unk>", "<s>", "</s>", *sorted(set(prose(9000))), *"0123456789R"]
    vocab = {piece: number for number, piece in enumerate(dict.fromkeys(known))}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], unk_token="<unk>"))
    inner.decoder = tokenizers.decoders.Fuse()
    Path("borrowed").mkdir()
    inner.save("borrowed/tokenizer.json")
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    Path("borrowed/tokenizer_config.json").write_text(json.dumps(config))
    return borrow(Path("borrowed"))


def test_rows_that_hold_their_start_and_end_tokens_get_them_once():
    tokenizer = word_tokenizer()

    def tokens(name, form):
        save(name, "\n".join(json.dumps({"text": form.format(row)}) for row in ROWS))
        found = prepare(Settings(data=(name,)), tokenizer).train
        return found.read(0, found.count).tolist()

    assert tokens("a.jsonl", "<s>{}</s>\n") == tokens("b.jsonl", "{}")


def test_a_tokenizer_that_does_not_know_the_text_is_refused_with_the_share():
    word_tokenizer()
    save("a.txt", "αβγ " * 2000)
    assert "turns 75% of the text into <unk>" in refusal(
        train, "a.txt", "run", "--tokenizer borrowed"
    )


@pytest.mark.parametrize("flags", ["", r"--split-on \n", r"--split-on \n --tokenizer borrowed"])
@pytest.mark.parametrize("tuned", [False, True])
def test_a_prompt_has_the_same_ids_in_transformers(text, flags, tuned):
    word_tokenizer("{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}")
    run = train(text, "run", "--steps 6", flags)
    if tuned:
        run = nanoglu.fit(init_from=run, data=text, split_on="\n", steps=3).folder
    ours, theirs = nanoglu.load(run).tokenizer, AutoTokenizer.from_pretrained(run / "best")
    for prompt in "A heron", "\nNobody", "":
        assert theirs(prompt).input_ids == encode_prompt(ours, prompt)
    assert len(encode_prompt(ours, "A")) == 2


def test_the_end_marker_in_a_prompt_begins_a_document(trained):
    tokenizer = nanoglu.load(trained).tokenizer
    assert encode_prompt(tokenizer, "<|endoftext|>") == [tokenizer.bos]
    expected = [*encode_prompt(tokenizer, "A"), tokenizer.bos, *tokenizer.encode("Our")]
    assert encode_prompt(tokenizer, "A\n<|endoftext|>\nOur") == expected


def test_nanogpts_characters_are_not_read_as_another_tokenizers_ids():
    np.random.default_rng(0).integers(65, size=9000).astype("<u2").tofile("train.bin")
    assert "--tokenizer chars" in refusal(train, "train.bin", "run")
    vocab = {f"t{number}": number for number in range(6000)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "t0")).save("large.json")
    assert "ids go up to 64" in refusal(train, "train.bin", "run", "--tokenizer large.json")


@pytest.mark.slow
def test_no_secret_of_a_comparisons_urls_is_stored_or_shown(capsys, cache):
    logins = []

    def answer(request, number):
        logins.append(request.headers["Authorization"])
        return 200, {}, prose(3000, len(request.path)).encode()

    with answering(answer) as url:
        first = url.replace("//", "//me:pa/ss-s3cret@")
        spec = f"data={first}/a.txt,{url}/b.txt?token=s3cret"
        flags = "--steps 1 --seeds 1 --lr 0.02 --processes 1 --ffn swiglu gelu --across"
        compare.main(words(TINY, flags, spec))
    assert "Basic bWU6cGEvc3MtczNjcmV0" in logins  # me:pa/ss-s3cret
    assert "s3cret" not in "".join(capsys.readouterr())
    for path in Path().rglob("*"):
        assert "s3cret" not in str(path) and (path.is_dir() or b"s3cret" not in path.read_bytes())


def test_an_at_sign_in_a_path_is_no_secret():
    for url in "https://a.org/gh/b@1.0/c.txt", "http://[::1]:80/b@1/c.txt":
        assert hide_secrets(url) == url
    url = "http://a.org:80/b.txt?mail=me@a.org"
    assert "a.org:80/b.txt" in hide_secrets(url) and with_secrets(hide_secrets(url)) == url


def test_a_damaged_download_is_fetched_again_and_a_good_one_outlasts_its_server(cache, no_pauses):
    replies = [(200, {"ETag": "1"}, prose(9000).encode())]
    with answering(lambda *_: replies[-1]) as url:
        expected = ids(f"{url}/a.txt")
        path = download.download(f"{url}/a.txt")
        path.write_bytes(path.read_bytes()[:2000])
        assert ids(f"{url}/a.txt") == expected
        for reply in (503, {}, b"Busy"), (200, {"ETag": "2"}, b""):
            replies.append(reply)
            assert ids(f"{url}/a.txt") == expected


def test_a_hub_dataset_is_read_again_when_it_has_changed(cache, monkeypatch, capsys):
    state = {"sha": "one"}

    def rows(*_):
        yield from ({"text": f"{state['sha']} {row}"} for row in ROWS)

    monkeypatch.setattr("data.readers.tables.dataset_rows", rows)
    with answering(lambda *_: (200, {}, json.dumps({"id": "a/b"} | state).encode())) as url:
        monkeypatch.setattr(
            huggingface_hub, "dataset_info", huggingface_hub.HfApi(url).dataset_info
        )
        first = ids("a/b")
        state["sha"] = "two"
        second = ids("a/b")
    state["sha"] = "three"
    assert first != second == ids("a/b") and hub.dataset_version("a/b") == "two"
    assert "an earlier copy" in capsys.readouterr().err


def test_a_damaged_tokenizer_in_best_is_set_aside(trained):
    shutil.copytree(trained, "run")
    Path("run/best/tokenizer.json").write_text("{")
    resume("run", "--steps 121")
    assert Path("run/best-damaged").exists() and AutoTokenizer.from_pretrained("run/best")


def test_a_best_that_a_kill_has_undone_gives_way_to_one_in_the_log(text):
    flags = "--steps 40 --eval-every 10 --warmup 0 --decay 0"
    with ctrl_c(at=20), pytest.raises(SystemExit):
        train(text, "run", flags)
    shutil.copytree("run/last", "kept")
    with ctrl_c(at=31), pytest.raises(SystemExit):
        resume("run")
    shutil.rmtree("run/last")
    shutil.move("kept", "run/last")
    resume("run", "--steps 22")
    compare.main(words("run", train(text, "other", "--steps 2")))
    assert read_metadata(Path("run/best/model.safetensors"))["step"] == 22


def test_a_resume_takes_last_and_names_init_from_for_anything_else(text):
    train(text, "run", "--steps 2 --keep-every 1")
    resume("run/last", "--steps 3")
    assert saved_step(Path("run")) == 3
    assert "--init-from run/best" in refusal(resume, "run/best")
    assert "--init-from run/last" in refusal(resume, "run", "--lr 0.005")


def test_a_negative_seed_is_refused(trained):
    assert "--seed must be at least 0" in refusal(sample.main, words(trained, "--seed -1"))


@pytest.mark.filterwarnings("ignore")
def test_locks_that_flock_has_left_keep_nobody_out_of_a_drive_without_it(text, cache, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no flock")

    train(text, "run", "--steps 1")
    assert list(cache.glob("*.lock"))
    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr("data.cache.note", pytest.fail)  # which it would give before it waits
    train(text, "other", "--steps 1")
    resume("run", "--steps 2")
    assert saved_step(Path("run")) == 2


def test_what_a_killed_process_was_writing_is_removed_and_a_live_ones_is_not():
    code = "import os, pathlib\nfrom common.files import replacing\n"
    code += "with replacing(pathlib.Path('a')) as partial: partial.touch(); os._exit(0)"
    finish(start("-c", [code], env={"PYTHONPATH": str(ROOT)}))
    assert len(os.listdir()) == 1
    with replacing(Path("a")) as first:
        first.touch()
        with replacing(Path("a")) as second:
            second.touch()
    assert os.listdir() == ["a"]


def test_a_full_disk_at_an_export_is_one_clear_line(trained, monkeypatch):
    def full(writer):
        raise OSError("12800 requested and 4680 written")  # as numpy words it

    monkeypatch.setattr("gguf.GGUFWriter.write_tensors_to_file", full)
    assert "cannot write all of a.gguf" in refusal(export.main, words(trained, "--out a.gguf"))
    assert not os.listdir()


def test_a_read_only_cache_that_lacks_the_text_names_the_variable(text, cache, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions would not stop root.
    assert "NANOGLU_CACHE" in refusal(train, text, "run")


def test_ctrl_c_during_the_imports_shows_no_traceback():
    def heed():  # A shell has the jobs in its background ignore it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [sys.executable, "-X", "importtime", ROOT / "train.py"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed)
    next(line for line in process.stderr if "torch" in line)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[1] and process.returncode == -signal.SIGINT


@pytest.mark.slow
def test_processes_save_and_end_when_their_launcher_is_killed(text):
    flags = "--steps 99999 --compile off --out run --data", text
    launcher = start(torchrun(), ROOT / "train.py", TINY, *flags)
    wait_for_step("run", 2, launcher)
    ranks = psutil.Process(launcher.pid).children()
    launcher.kill()
    try:
        launcher.communicate(timeout=60)  # They hold its pipes until they end.
    finally:
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.kill()
    assert saved_step(Path("run")) == column("run", "step")[-1]


def test_a_chat_forgets_at_reset_and_ends_at_quit(monkeypatch, capsys):
    rows = ({"prompt": row, "completion": "Yes."} for row in ROWS)
    run = train(save("a.jsonl", "\n".join(map(json.dumps, rows))), "run", "--steps 1 --context 99")
    prompts = []
    monkeypatch.setattr(sample, "continue_ids", lambda m, t, ids, how: prompts.append(ids) or ["A"])
    monkeypatch.setattr("sys.stdin", io.StringIO("Row\nRow\n/reset\nRow\n/quit\nRow\n"))
    sample.main(words(run, "--chat"))
    assert len(prompts) == 3 and prompts[0] == prompts[2] != prompts[1]
    export.main(words(run, "--out a.gguf"))
    assert "context is only 99 tokens" in capsys.readouterr().err
