import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import filelock
import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    assert_same_run,
    before_each_step,
    column,
    ctrl_c,
    finish,
    refusal,
    resume,
    start,
    train,
    wait_for_step,
    words,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sample
from runtime.store.folder import saved_step

# 30 steps make more than one pass over the text.
FLAGS = "--steps 30 --dropout 0.1 --eval-every 7 --save-every 5"
LONG = "--steps 200 --dropout 0.1 --eval-every 50"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, text):
    return train(text, tmp_path_factory.mktemp("unbroken") / "run", LONG)


@pytest.fixture
def copy(trained):
    return Path(shutil.copytree(trained, "run"))


def interrupted(at, *arguments):
    with ctrl_c(at), pytest.raises(SystemExit, match="130"):
        train(*arguments)


@pytest.mark.parametrize("flags", ["", "--optimizer adamw --precision bf16 --micro-batch-size 4"])
def test_resume_is_bit_identical_from_another_folder_with_the_cache_deleted(
    text, flags, cache, monkeypatch, capsys
):
    shutil.copy(text, "a.txt")
    whole = train("a.txt", "whole", FLAGS, flags).absolute()
    assert float(capsys.readouterr().err.partition(" epochs")[0].split()[-1]) > 1
    interrupted(12, "a.txt", "run", FLAGS, flags)
    assert saved_step(Path("run")) == 12 and "--resume run" in capsys.readouterr().err
    shutil.rmtree(cache)
    monkeypatch.chdir(whole)
    resume("../run")
    assert_same_run(whole, "../run")


@pytest.mark.slow
def test_a_compiled_run_is_one_graph_compiled_once_and_resumes_bit_identically(text):
    from torch._dynamo.utils import counters

    flags = FLAGS, "--steps 14 --layers 1 --context 128 --precision bf16 --compile on"
    torch.set_num_threads(2)  # threads could add up in any order
    try:
        counters.clear()
        with torch._dynamo.config.patch(error_on_recompile=True):
            train(text, "whole", *flags)
        assert not counters["graph_break"]
        assert counters["stats"]["unique_graphs"] == 2  # the check for a compiler, and the model
        interrupted(12, text, "run", *flags)
        resume("run")
    finally:
        torch.set_num_threads(1)
    assert_same_run("whole", "run")
    eager = train(text, "eager", *flags, "--compile off")
    assert column("run", "val_loss") == pytest.approx(column(eager, "val_loss"), rel=0.05)


@pytest.mark.slow
def test_sigterm_saves_and_meanwhile_sampling_works_and_a_second_trainer_is_refused(text):
    process = start(
        ROOT / "train.py", TINY, "--data", text, "--out run --steps 9999 --save-every 1"
    )
    try:
        wait_for_step("run", 3, process)
        for _ in range(10):
            sample.main(words("run --max-new-tokens 2"))
        assert "another process is training" in refusal(resume, "run")
    finally:
        process.terminate()
    _, err = finish(process, succeeds=False)
    assert "--resume run" in err and "Traceback" not in err
    assert saved_step(Path("run")) == column("run", "step")[-1]


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGHUP, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_a_signal_that_also_closes_stderr_still_saves(text, number):
    """As in `train.py 2>&1 | tee log`, or in a terminal that is closed."""
    flags = "--out run --steps 9999 --eval-every 1 --save-every 9999"
    process = start(ROOT / "train.py", TINY, "--data", text, flags)
    wait_for_step("run", 2, process)
    process.stdout.close()
    process.stderr.close()
    wait_for_step("run", column("run", "step")[-1] + 2, process)
    process.send_signal(number)
    assert process.wait(60) == 130 and saved_step(Path("run")) == column("run", "step")[-1]


def test_without_flock_a_killed_run_resumes_and_a_live_one_keeps_others_out(copy, monkeypatch):
    code = "import filelock\nwith filelock.SoftFileLock('run/.lock'): input('held\\n')"
    monkeypatch.setattr("common.files.FileLock", filelock.SoftFileLock)
    (copy / ".lock").unlink(missing_ok=True)
    holder = start("-c", [code], stdin=subprocess.PIPE)
    holder.stdout.readline()
    assert "delete run/.lock" in refusal(resume, copy, "--steps 121")
    holder.kill()
    holder.communicate()
    resume(copy, "--steps 121")
    assert saved_step(copy) == 121


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_at_once(text):
    code = (
        "import signal, train\n"
        "train.schedule = lambda *_: [signal.raise_signal(signal.SIGINT) for _ in 'ab']\n"
        "train.main()"
    )
    process = start("-c", [code], TINY, "--data", text, "--out run", env={"PYTHONPATH": str(ROOT)})
    finish(process, succeeds=False)
    assert process.returncode == 130 and not Path("run/last").exists()


@pytest.mark.slow
def test_after_sigkill_the_run_resumes_to_the_same_end_and_logs_each_step_once(text, unbroken):
    process = start(ROOT / "train.py", TINY, "--data", text, "--out run --save-every 20", LONG)
    wait_for_step("run", 55, process)
    process.kill()
    finish(process, succeeds=False)
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 9')
    time.sleep(1)  # TensorBoard orders its files by their second. A new process takes longer.
    resume("run")
    assert_same_run(unbroken, "run")
    scalars = EventAccumulator("run/tensorboard").Reload().Scalars("train_loss")
    assert [scalar.step for scalar in scalars] == list(range(1, 201))


@pytest.mark.slow
def test_the_folder_resumes_and_samples_as_it_stands_before_every_rename(text, monkeypatch):
    moments = []

    def photographed(function):
        def call(*arguments, **options):
            if Path("run/config.toml").exists():
                moments.append(Path(shutil.copytree("run", f"moment{len(moments)}")))
            return function(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in "replace", "rename":
            patch.setattr(os, name, photographed(getattr(os, name)))
        train(text, "run", "--steps 2 --save-every 1 --eval-every 1 --layers 1")
    moments.append(Path(shutil.copytree("run", "after the last")))
    assert {saved_step(moment) for moment in moments} == {0, 1, 2}
    for moment in moments:
        if (moment / "best").exists():
            sample.main(words(moment, "--max-new-tokens 1"))
        resume(moment)
        assert_same_run("run", moment)


@pytest.mark.slow
def test_a_full_disk_gets_a_message_and_keeps_the_earlier_checkpoint(copy):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    process = start(ROOT / "train.py", "--resume run --steps 125", preexec_fn=limit)
    _, err = finish(process, succeeds=False)
    assert "free some disk space" in err and "Traceback" not in err
    assert saved_step(copy) == 120 and not list(copy.rglob("*.partial"))
    resume(copy)
    assert column(copy, "step") == list(range(1, 126))


def test_steps_extends_a_finished_run_which_may_change_its_layout(copy, text):
    resume(copy)
    assert column(copy, "step") == list(range(1, 121))
    shutil.copy(text, "moved.txt")
    resume(copy, "--steps 130 --micro-batch-size 2 --data moved.txt")
    assert column(copy, "step") == list(range(1, 131))
    assert "past --steps 100" in refusal(resume, copy, "--steps 100")


@pytest.mark.skipif(torch.cuda.is_available() or torch.mps.is_available(), reason="needs no GPU")
def test_a_run_from_a_gpu_resumes_on_a_cpu(copy):
    config = copy / "config.toml"
    config.write_text(config.read_text().replace('"cpu"', '"cuda"').replace('"fp32"', '"fp16"'))
    resume(copy, "--steps 121")
    assert saved_step(copy) == 121 and 'device = "cpu"' in config.read_text()


def test_a_changed_model_or_text_is_refused_with_the_difference(copy, text):
    assert "--dim was 48, not 96" in refusal(resume, copy, "--dim 96")
    assert "--ffn was swiglu, not gelu" in refusal(resume, copy, "--ffn gelu")
    Path("other.txt").write_bytes(b"#" + text.read_bytes()[1:])
    assert "other.txt has changed" in refusal(resume, copy, "--data other.txt")
    config = copy / "config.toml"
    config.write_text(config.read_text().replace("layers = 2", "layers = 3"))
    assert "--layers 2, not 3" in refusal(resume, copy)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "resume/120.safetensors", "config.json", "tokenizer.model"]
)
def test_a_truncated_file_is_named(copy, name):
    path = copy / "last" / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert str(path) in refusal(resume, copy, "--steps 125")
    if "resume" not in name:
        assert str(path) in refusal(sample.main, ["run/last"])


def test_a_newer_format_is_named(copy):
    path = copy / "last/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"nanoglu_format_version": 99}))
    assert f"{path}: its format version 99 is newer" in refusal(resume, copy)


def test_running_out_of_memory_loses_no_finished_step(text):
    def fail(step, seed):
        if step == 5:
            raise torch.OutOfMemoryError("CUDA out of memory")

    with before_each_step(fail):
        assert "--micro-batch-size 8" in refusal(train, text, "run", "--steps 8 --eval-every 3")
    assert saved_step(Path("run")) == 4
    resume("run")
    assert_same_run("run", train(text, "whole", "--steps 8 --eval-every 3"))
