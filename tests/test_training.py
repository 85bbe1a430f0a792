import math
import random
import re
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    assert_same_run,
    before_each_step,
    column,
    finish,
    log,
    prose,
    random_model,
    random_tokens,
    refusal,
    start,
    train,
    wait_for_step,
    words,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import eval as eval_command
import nanoglu
import train as train_command
from configs.settings import Settings
from runtime.optimizer import make_optimizer, orthogonalize, schedule
from runtime.store.checkpoint import Checkpoint


@pytest.mark.parametrize("flags", ["--optimizer adamw", "--precision bf16 --ffn gelu --layers 1"])
def test_the_model_learns_with_default_learning_rates(text, flags):
    run = train(text, "run", "--steps 120", flags)
    assert column(run, "train_loss")[0] < math.log(400)
    assert column(run, "val_bpb")[-1] < 1  # the grammar itself has about 0.25


def test_a_run_says_what_it_chose_and_leaves_a_whole_folder(text, trained, capsys):
    run = train(text, "run", "--steps 7 --eval-every 100 --log-every 3")
    out, err = capsys.readouterr()
    for said in "cpu, fp32, compile off, 1 process", "parameters", "epochs", "sample.py run":
        assert said in err
    assert out.strip()
    assert column(run, "step") == [3, 6, 7]
    figures = {"step", "train_loss", "lr", "grad_norm", "tokens_per_s", "elapsed_s"}
    assert set(log(run)[0]) == figures and set(log(run)[-1]) == figures | {"val_loss", "val_bpb"}
    assert (trained / "loss.png").read_bytes().startswith(b"\x89PNG")
    scalars = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train_loss")
    assert [s.value for s in scalars] == pytest.approx(column(run, "train_loss"))
    for name in "best", "last":
        Checkpoint.open(run / name).load()


def test_with_no_data_it_trains_on_the_standard_library(capsys):
    train_command.main(words(TINY, "--steps 1 --max-bytes 300000"))
    assert "of the Python standard library" in capsys.readouterr().err
    assert column("runs/swiglu-1", "lr")[0] > 0


@pytest.mark.parametrize(
    "content",
    [
        prose(5000),
        "".join(random.Random(0).choices([chr(0x4E00 + i) for i in range(3000)], k=20_000)),
    ],
    ids=["5 kB", "CJK"],
)
def test_small_texts_and_large_alphabets_train_with_the_defaults(content, capsys):
    Path("a.txt").write_text(content, encoding="utf-8")
    train_command.main(words("--data a.txt --steps 1 --out run"))
    assert f"vocabulary {Checkpoint.open('run').config.vocab_size:,}" in capsys.readouterr().err


def test_a_text_shorter_than_the_context_is_refused_and_leaves_no_run():
    Path("a.txt").write_text("Too short to learn from.")
    assert "--context 32" in refusal(train, "a.txt", "run")
    assert not Path("run").exists()


def test_an_out_that_holds_a_run_is_refused_and_kept(trained, text):
    before = log(trained)
    assert "--resume" in refusal(train, text, trained)
    assert log(trained) == before


def test_a_runs_config_repeats_it(trained):
    train_command.main(words("--config", trained / "config.toml", "--out again"))
    assert_same_run(trained, "again")


def test_the_evaluation_interval_changes_no_training_loss(text):
    runs = [train(text, f"run{n}", "--steps 8 --dropout 0.2 --eval-every", n) for n in (2, 100)]
    assert column(runs[0], "train_loss") == column(runs[1], "train_loss")
    assert column(runs[0], "val_loss")[-1] == column(runs[1], "val_loss")[-1]


def test_best_keeps_the_lowest_held_out_loss_and_last_the_end(text, capsys):
    Path("val.txt").write_text("Quite unlike: 12 + 34 = 46? " * 20)
    run = train(text, "run", "--val-data val.txt --steps 40 --eval-every 5")
    best = min((line for line in log(run) if "val_loss" in line), key=lambda line: line["val_loss"])
    assert (
        best["step"] < 40 and f"best checkpoint, of step {best['step']}:" in capsys.readouterr().err
    )
    for name, line in ("best", best), ("last", log(run)[-1]):
        scores = eval_command.evaluate(eval_command.Flags(f"run/{name}"))
        assert scores["val_loss"] == pytest.approx(line["val_loss"], rel=1e-5)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(text):
    message = refusal(train, text, "run", "--steps 50 --optimizer adamw --lr 1e4 --save-every 1")
    assert "not finite" in message and "--lr" in message
    assert re.search(r"still holds step \d", message)
    assert Checkpoint.open("run/last").load()(random_tokens(1, 8)).isfinite().all()


def test_running_out_of_gpu_memory_names_the_micro_batch_size(text):
    def step(*arguments):
        raise torch.OutOfMemoryError

    with before_each_step(step):
        assert "--micro-batch-size 8" in refusal(train, text, "run")


@pytest.mark.slow
def test_without_a_compiler_auto_trains_eagerly_and_on_is_refused(text):
    env = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(Path("inductor").absolute())}
    long_run = ROOT / "train.py", TINY, "--data", text, "--steps 999999999"
    process = start(*long_run, "--out run", env=env)
    wait_for_step("run", 2, process)
    process.terminate()
    _, err = finish(process, succeeds=False)
    assert "so training is eager" in err and "compile off" in err and "Traceback" not in err
    _, err = finish(start(*long_run, "--compile on", env=env), succeeds=False)
    assert "--compile off" in err and "Traceback" not in err


def test_the_schedule_rises_holds_and_falls():
    settings = Settings(steps=10, warmup=0.2, decay=0.4)
    shares = [schedule(step, settings) for step in range(1, 11)]
    assert shares == pytest.approx([0.5, *[1] * 6, 0.75, 0.5, 0.25])
    assert schedule(1, Settings(steps=1)) == schedule(1, Settings(steps=1, warmup=0, decay=0)) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalize_gives_the_polar_factor(dtype):
    torch.manual_seed(0)
    matrices = torch.randn(3, 32, 96) * torch.tensor([1e-5, 1, 1e3])[:, None, None]
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    assert (orthogonalize(matrices.to(dtype)) - u @ vh).norm() < 0.06 * (u @ vh).norm()
    assert not orthogonalize(torch.zeros(1, 4, 8, dtype=dtype)).any()


def test_muon_moves_each_projection_along_its_own_polar_factor():
    model, gradients = random_model(), random_model()
    torch.manual_seed(0)
    for parameter, gradient in zip(model.parameters(), gradients.parameters(), strict=True):
        parameter.grad = gradient.data.normal_().clone()
    before = {name: weight.clone() for name, weight in model.named_weights()}
    optimizer = make_optimizer(model, Settings(weight_decay=0, lr=0.1, dim=96))
    optimizer.step()
    for (name, after), (_, gradient) in zip(
        model.named_weights(), gradients.named_weights(), strict=True
    ):
        moved = before[name] - after
        if "_proj" in name:
            u, _, vh = torch.linalg.svd(gradient, full_matrices=False)
            assert torch.cosine_similarity(moved.flatten(), (u @ vh).flatten(), 0) > 0.97
            assert moved.square().mean().sqrt() == pytest.approx(0.1 / math.sqrt(96), rel=0.05)
        else:  # AdamW's first step is the gradient's sign
            assert torch.equal(moved.sign(), gradient.sign())


def test_a_rope_theta_that_trains_also_opens(text):
    assert (
        nanoglu.load(train(text, "run", "--steps 1 --rope-theta 0.5")).model.config.rope_theta
        == 0.5
    )
