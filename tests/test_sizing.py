"""--size, --minutes, and what a run says of its plan and shows of its progress."""

import json
import re
import time
import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import (
    ROOT,
    assert_same_run,
    before_each_step,
    column,
    finish,
    prose,
    refusal,
    resume,
    start,
    torchrun,
    train,
    words,
)
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import runtime.job
import train as train_command
from configs.settings import Settings
from data.corpus import prepare
from runtime.flops import estimate_flops
from runtime.job import Job
from runtime.optimizer import schedule
from runtime.shortcuts import as_scored
from runtime.sizing import pacing, timing
from runtime.sizing import planner as autosize
from runtime.sizing import rules as sizing
from runtime.store.options import read_options


@settings(max_examples=30)
@given(st.floats(5.47, 9), st.sampled_from([{}, {}, {"heads": 8}, {"layers": 4}, {"kv_heads": 2}]))
@example(6.0, {"heads": 8})
@example(5.48, {"heads": 8})
@pytest.mark.slow
def test_any_size_is_met_within_15_percent_whatever_else_is_given(exponent, flags):
    size = 10**exponent
    outline = sizing.outline(size) | flags
    chosen = Settings(**outline | sizing.shape(size, Settings(**outline), flags))
    chosen.check()
    assert all(getattr(chosen, name) == value for name, value in flags.items())
    assert chosen.model_config().parameters == pytest.approx(size, rel=0.15)


def test_size_counts_the_vocabulary_that_the_text_gives_and_leaves_plain_settings(text):
    train_command.main(words("--size 0.3M --steps 2 --batch-size 2 --out run --data", text))
    assert json.loads(Path("run/run.json").read_text())["parameters"] == pytest.approx(
        3e5, rel=0.15
    )
    stored = tomllib.loads(Path("run/config.toml").read_text())
    assert "size" not in stored and (stored["steps"], stored["batch_size"]) == (2, 2)
    train_command.main(words("--config run/config.toml --out again"))
    assert_same_run("run", "again")
    assert "--steps extends" in refusal(resume, "run", "--minutes 1")


def test_a_flag_wins_even_at_its_default_and_size_wins_over_a_file(text):
    flags = f"--size 2M --data {text}"
    chosen, _ = read_options(words(flags, "--steps", Settings.steps, "--heads", Settings.heads))
    assert (chosen.steps, chosen.heads) == (Settings.steps, Settings.heads)
    Path("a.toml").write_text("dim = 16\nsteps = 7\n")
    chosen, _ = read_options(words(flags, "--config a.toml"))
    assert chosen.steps == 7 and chosen.dim > 100


@pytest.fixture
def clock(monkeypatch):
    """A machine of 1 GFLOP/s."""

    def step_parts(settings, config, rows):
        return estimate_flops(config) / 1e9, 0.0

    monkeypatch.setattr(timing, "step_parts", step_parts)


@pytest.mark.slow
def test_minutes_fill_the_time_with_a_model_that_grows_with_it(clock):
    short, long = (read_options(words("--max-bytes 3000000 --minutes", m))[0] for m in (60, 1000))
    for chosen, minutes in (short, 60), (long, 1000):
        seconds = chosen.tokens * estimate_flops(as_scored(chosen, chosen.vocab_size)) / 1e9
        assert seconds == pytest.approx(60 * minutes, rel=0.15)
    assert long.model_config().parameters > 2 * short.model_config().parameters


def test_minutes_time_a_whole_batch_on_each_process_so_more_of_them_get_a_larger_model(monkeypatch):
    def step_parts(settings, config, rows):  # A call takes a second, however few its rows.
        return 1 / (rows * config.context) * estimate_flops(config) / 5e6, 0.0

    def size(processes):
        job = Job("cpu", "fp32")
        job.size, job.gather = processes, lambda value: [value]
        monkeypatch.setattr(autosize, "Job", lambda *_: job)
        return read_options(words("--max-bytes 3000000 --minutes 9"))[0].model_config().parameters

    monkeypatch.setattr(timing, "step_parts", step_parts)
    assert size(8) > 1.5 * size(1)


def test_a_small_text_gets_a_small_regularised_model_and_stops_early(text, clock, capsys):
    chosen, _ = read_options(words("--minutes 9999 --data", text))
    assert chosen.dropout > 0 and chosen.model_config().parameters < 5e5 and chosen.steps < 500
    assert "stops early" in capsys.readouterr().err


def test_when_fine_tuning_minutes_pick_only_the_steps(trained, text, clock):
    plain, timed = (
        read_options(words("--init-from", trained, "--data", text, flags))[0]
        for flags in ("", "--minutes 0.1")
    )
    assert plain.differences(timed) == ["steps", "max_epochs", "minutes"]
    assert "takes no --size" in refusal(train_command.main, words("--size 1M --init-from", trained))


@pytest.mark.slow
def test_two_processes_agree_on_what_minutes_choose(text):
    _, err = finish(start(torchrun(), ROOT / "train.py", "--minutes 0.02 --out two --data", text))
    assert column("two", "step")[-1] == tomllib.loads(Path("two/config.toml").read_text())["steps"]
    assert "2 processes" in err


@pytest.mark.slow
def test_a_dry_run_foretells_the_epochs_and_the_time(text, capsys):
    def epochs():
        return float(re.search(r"([\d.]+) epochs", "".join(capsys.readouterr()))[1])

    train(text, "run", "--steps 20 --dry-run")
    foretold = epochs()
    train(text, "run", "--steps 20")
    assert foretold == pytest.approx(epochs(), rel=0.05)
    train_command.main(words("--dim 1024 --layers 16 --dry-run"))
    out = capsys.readouterr().out
    assert "0.00 tokens for each parameter" in out and re.search(r"time +about \d", out)
    train_command.main(["--dry-run"])
    assert "warning" not in capsys.readouterr().err


def test_each_evaluation_leaves_a_sample_and_a_resume_repeats_none(text):
    flags = "--eval-every 4 --warmup 0 --decay 0"
    whole, run = train(text, "whole", flags, "--steps 12"), train(text, "run", flags, "--steps 8")
    with (run / "samples.txt").open("a") as file:
        file.write("--- step 10 ---\nfrom a step that a kill undid\n\n")
    time.sleep(1)  # Within a second, TensorBoard sorts a process's tenth file before its ninth.
    resume(run, "--steps 12")
    samples = (run / "samples.txt").read_text("utf-8")
    assert samples == (whole / "samples.txt").read_text("utf-8")
    assert re.findall(r"--- step (\d+) ---", samples) == ["4", "8", "12"]
    events = EventAccumulator(str(run / "tensorboard")).Reload().Tensors("sample/text_summary")
    assert [event.step for event in events] == [4, 8, 12]
    shown = events[-1].tensor_proto.string_val[0].decode()
    assert shown.split() == samples.partition("step 12 ---")[2].split()

    (run / "samples.txt").write_text("mine")
    resume(run, "--steps 13")
    assert (run / "samples.txt").read_text() == "mine"


@pytest.mark.parametrize(("slower", "from_second"), [(1, 0), (1.6, 0), (2, 30), (0.5, 10)])
@pytest.mark.slow
def test_minutes_end_on_time_when_the_machine_changes_speed_and_the_run_repeats(
    monkeypatch, slower, from_second
):
    Path("long.txt").write_text(prose(100_000))
    now = [0.0]

    def timed(step, seed):
        now[0] += slower if now[0] >= from_second else 1

    for module in autosize, pacing, runtime.job:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(timing, "step_parts", lambda *_: (0.5 / 256, 0.5))
    with before_each_step(timed):
        run = train("long.txt", "run", "--minutes 1.5 --val-bytes 500")
    assert now[0] + autosize.OVERHEAD == pytest.approx(90, rel=0.05)
    train_command.main(words("--config run/config.toml --out again"))
    assert_same_run(run, "again")


@given(st.integers(1, 30), st.integers(1, 9), st.floats(0, 1), st.floats(0, 1))
def test_evenly_spaced_milestones_give_the_plain_schedule(parts, each, warmup, decay):
    plain = Settings(steps=parts * each, warmup=round(warmup, 3), decay=round(decay, 3))
    for stretch in 1, 3:  # as when --steps has extended the run
        milestones = tuple(range(each * stretch, plain.steps * stretch + 1, each * stretch))
        for step in range(1, plain.steps + 1):
            paced = schedule(step, replace(plain, milestones=milestones))
            assert paced == pytest.approx(schedule(step, plain))


def test_a_small_text_gets_a_smaller_vocabulary_unless_one_is_asked_for():
    def learnt(flags):
        return prepare(read_options(words(flags))[0]).tokenizer.size

    small = learnt("--max-bytes 150000")
    assert 1000 < small < 2000 and learnt("--max-bytes 600000") > 2 * small
    assert learnt("--max-bytes 150000 --vocab-size 3000") == 3000
    assert learnt("--max-bytes 150000 --size 2M") == small


def test_a_fitted_vocabulary_outlasts_sizing_a_dry_run_and_init_from(trained, capsys):
    flags = "--max-bytes 60000 --dim 24 --layers 1 --heads 2 --context 16 --steps 1"
    train_command.main(words(flags, "--out run"))
    record = json.loads(Path("run/run.json").read_text())
    again = read_options(words("--config run/config.toml --minutes 0.1"))[0]
    assert again.vocab_size == record["vocab_size"] < 1000
    assert read_options(words("--config run/config.toml --init-from run"))[0].init_from
    train_command.main(words(flags, "--dry-run"))
    assert f"model     {record['parameters']:,}" in capsys.readouterr().out
    borrowed = read_options(words("--max-bytes 3000 --size 0.5M --tokenizer run"))[0]
    assert borrowed.vocab_size == record["vocab_size"]


def test_a_stored_fine_tuning_gains_nothing_from_the_default_preset(trained):
    Path("old.toml").write_text(f"init_from = '{trained}'")
    chosen, _ = read_options(["--config", "old.toml"])
    assert (chosen.optimizer, chosen.negatives, chosen.refresh_embedding) == ("adamw", 0, False)
