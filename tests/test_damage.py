"""No damaged file, odd value or stray folder gives a wrong figure, a traceback or a loss."""

import io
import json
import os
import random
import re
import resource
import shlex
import shutil
import signal
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
from helpers import ROOT, TINY, column, finish, prose, refusal, resume, start, train, words

import compare
import eval as eval_command
import export
import sample
import train as train_command
from analysis.comparing.results import group_runs
from common.messages import UserError
from runtime.store import checkpoint
from runtime.store.tensors import read_metadata

FLAGS = "--steps 6 --eval-every 3 --layers 1"


@pytest.fixture(scope="module")
def pristine(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("pristine")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NANOGLU_CACHE", str(folder / "cache"))
        time.sleep(max(0, text.stat().st_ctime + 2.1 - time.time()))  # until its index is cached
        train(text, folder / "run", FLAGS)
        train(text, folder / "other", FLAGS, "--ffn relu2")
    return folder


@pytest.fixture
def run(pristine, monkeypatch):
    shutil.copytree(pristine, ".", dirs_exist_ok=True)
    monkeypatch.setenv("NANOGLU_CACHE", str(Path("cache").absolute()))
    return Path("run")


def outcomes():
    """Of each command: what it gave or else its error, and what it said meanwhile."""

    def compared():
        print([variant.finals("val_loss") for variant in group_runs(["run", "other"]).variants])

    def exported():
        export.main(words("run --out model.gguf"))
        print(hash(Path("model.gguf").read_bytes()))
        Path("model.gguf").unlink()

    def resumed():
        with redirect_stdout(io.StringIO()):  # its sample may come from another best/
            resume("run", "--steps 7")
        print(column("run", "val_loss")[-1])

    for action in (
        lambda: eval_command.main(words("run --json")),
        lambda: sample.main(words("run --seed 0 --max-new-tokens 9")),
        exported,
        compared,
        resumed,
    ):
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            try:
                action()
            except (SystemExit, UserError, OSError) as error:
                yield None, str(error)
            else:
                yield out.getvalue(), err.getvalue()


def damage(path, rng):
    content = path.read_bytes()
    at, lines = rng.randrange(len(content)), content.splitlines(keepends=True)
    line = rng.randrange(len(lines))
    damages = {
        "cut": content[:at],
        "emptied": b"",
        "overwritten": content[:at] + b"\xff" * len(content[at : at + 4096]) + content[at + 4096 :],
        "zeroed": content[:at] + bytes(len(content[at : at + 64])) + content[at + 64 :],
        "one bit": content[:at] + bytes([content[at] ^ 1 << at % 7]) + content[at + 1 :],
        "less a line": b"".join(lines[:line] + lines[line + 1 :]),
        "other JSON": rng.choice([b"[]", b"{}", b"null", b"7"]),
        "deleted": None,
    }
    kind = rng.choice(list(damages))
    path.unlink() if damages[kind] is None else path.write_bytes(damages[kind])
    return kind


@pytest.mark.slow
def test_whatever_file_is_damaged_each_command_is_right_or_says_so(run, pristine):
    def restore():
        for name in "run", "cache":
            shutil.rmtree(name)
            shutil.copytree(pristine / name, name)

    right = [result for result, _ in outcomes()]
    assert all(right)
    restore()
    found = (path for name in ("run", "cache") for path in sorted(Path(name).rglob("*")))
    files = [path for path in found if path.is_file() and path.stat().st_size]
    wrong = []
    for seed in range(int(os.environ.get("NANOGLU_TEST_DAMAGES", 20))):
        rng = random.Random(seed)
        kind = damage(path := rng.choice(files), rng)
        for expected, (result, said) in zip(right, outcomes(), strict=True):
            named = re.search(r"\brun\b|cache", said)
            if not (result == expected or ("damaged" in said if result else named)):
                wrong.append((seed, str(path), kind, result, said))
        restore()
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.parametrize("kind", ["tokens", "json", "model"])
def test_a_damaged_cache_is_rebuilt_with_a_note(run, text, kind, capsys):
    for path in Path("cache").glob(f"*.{kind}"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 4 * 2])
    assert column(train(text, "again", FLAGS), "val_bpb") == column(run, "val_bpb")
    assert "damaged, so it is rebuilt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "command"),
    [
        ("best/tokenizer.model", b"", sample.main),
        ("best/config.json", b"[]", sample.main),
        ("run.json", b"{}", eval_command.main),
    ],
)
def test_a_file_of_another_form_is_named(run, name, content, command):
    (run / name).write_bytes(content)
    assert name in refusal(command, ["run"])


def test_a_log_that_ends_early_is_not_compared(run):
    log = run / "metrics.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:3]))
    assert "ends early, at step 3 of 6" in refusal(compare.main, ["run", "other"])


@pytest.mark.parametrize("filler", [b"\xff", b"\0"])
def test_overwritten_weights_are_refused_and_best_does_not_block_a_resume(run, filler):
    with (run / "best/model.safetensors").open("rb+") as file:
        file.seek(-9000, os.SEEK_END)
        file.write(filler * 4096)
    for command in sample.main, eval_command.main:
        assert "damaged" in refusal(command, ["run"])
    resume(run, "--steps 7")
    assert read_metadata(run / "best/model.safetensors")["step"] == 7


def test_an_edited_setting_is_named(run):
    config = run / "config.toml"
    config.write_text(config.read_text().replace("seed = 0", "seed = 5"))
    assert "--seed 0, not 5" in refusal(resume, run)


def test_a_run_without_last_is_refused_and_kept(run):
    shutil.rmtree(run / "last")
    assert "is gone" in refusal(resume, run) and len(column(run, "step")) == 6


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((compare, name) for name in ("report.md", "results.json", "loss.png")),
        *((train_command, name) for name in ("run.json", "config.toml", "samples.txt")),
    ],
)
def test_no_command_replaces_a_file_that_it_did_not_write(run, text, command, name):
    Path("mine").mkdir()
    Path("mine", name).write_text("{}")
    flags = "run other" if command is compare else words(TINY, "--data", text)
    assert name in refusal(command.main, words(flags, "--out mine"))
    assert Path("mine", name).read_text() == "{}"


def test_what_is_printed_after_a_failure_before_the_first_save_works(text, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device", "somewhere")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_tensors", full)
        message = refusal(train_command.main, words(TINY, FLAGS, "--out=-dash --data", text))
    assert "intact" not in message and "somewhere" in message
    train_command.main(shlex.split(message.partition("train.py")[2]))
    assert column("-dash", "step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_sigterm_during_preparation_leaves_no_scratch(cache):
    Path("large.txt").write_text(prose(10**5) * 400, "utf-8")
    process = start(ROOT / "train.py", TINY, "--data large.txt")
    while not list(cache.glob("*.scratch/*")):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    assert "Traceback" not in finish(process, succeeds=False)[1]
    assert sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) < 10**5


@pytest.mark.parametrize(
    "flags",
    [
        "--dim 100000000000000000001",
        "--batch-size 100000000000000000001",
        "--batch-size 1000000000",
        "--lr 1e308",
        "--ffn-multiplier 1e308",
        "--layers 999999999",
        "--minutes 1e308",
        "--size 1e308",
    ],
)
def test_a_value_past_any_use_is_refused_by_its_limit(flags, cache):
    message = refusal(train_command.main, words(flags))
    assert flags.split()[0] in message and re.search("at most|from 0", message)


@pytest.mark.slow
def test_a_name_that_is_not_utf8_and_a_failed_allocation_get_a_line(text):
    assert "not UTF-8" in refusal(train, os.fsdecode(b"caf\xe9.txt"), "run")

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9, 6 * 10**9))

    process = start(ROOT / "train.py", "--dim 8192 --data", text, preexec_fn=limit)
    _, err = finish(process, succeeds=False)
    assert "memory" in err and "Traceback" not in err


def test_a_loss_worse_than_guessing_gets_a_warning(text, capsys):
    train(text, "run", FLAGS, "--lr 50 --steps 2")
    assert "worse than a uniform guess" in capsys.readouterr().err


@pytest.mark.filterwarnings("error:Glyph")
def test_a_name_stays_text_and_a_log_file_gets_whole_lines(text, capsys):
    names = ["日本語\x1b[2J", "b\r"]
    for name in names:
        train(text, name, FLAGS)
    compare.main([*names, "--out", "out"])
    shown = "".join(capsys.readouterr()) + Path("out/report.md").read_bytes().decode()
    assert "日本語" in shown and not re.search("[\x1b\r]", shown)
    assert len(json.loads(Path("out/results.json").read_text())["variants"]) == 2


def test_neither_a_runs_sample_nor_a_dry_run_drives_the_terminal(text, capsys):
    Path("a\x1b[2J.txt").write_text("\x1b[2J red \x1b[31m\n" * 400)
    train("a\x1b[2J.txt", "run", FLAGS, "--steps 20")
    assert "x1b[" in (out := capsys.readouterr().out) and "\x1b" not in out
    compare.main(words(TINY, "--dry-run --vary", [f"data=a\x1b[2J.txt,{text}"]))
    assert "\x1b" not in "".join(capsys.readouterr())
