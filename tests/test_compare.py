import json
import re
import shlex
import shutil
import signal
import tomllib
import weakref
from pathlib import Path

import psutil
import pytest
from helpers import (
    ROOT,
    TINY,
    assert_same_run,
    column,
    ctrl_c,
    finish,
    prose,
    refusal,
    start,
    torchrun,
    train,
    wait_for_step,
    words,
)
from scipy import stats

import compare
import train as train_command
from runtime.store.folder import read_run_settings

QUICK = TINY, "--steps 6 --layers 1 --eval-every 3 --processes 1 --no-multiplier"


def run(text, *flags):
    rate = "" if re.search("--lr|lr=|--tuned", " ".join(words(*flags))) else "--lr 0.02"
    typed = [word for word in words(*flags) if word != "--tuned"]  # which leaves the rate open
    compare.main(words(*QUICK, "--data", text, "--out out", rate, typed))
    return json.loads(Path("out/results.json").read_text())


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path("out").glob("*/last/model.safetensors")}


def test_the_default_comparison_reports_what_its_runs_logged(text, capsys):
    results = run(text, "--seeds 3")
    base, *others = results["variants"]
    assert [results["baseline"], *(v["name"] for v in others)] == ["swiglu", "geglu", "gelu"]
    for variant in others:
        finals = [column(Path("out", folder), "val_loss")[-1] for folder in variant["runs"]]
        assert variant["val_loss"] == finals and variant["parameters"] == base["parameters"]
        test = stats.ttest_rel(finals, base["val_loss"])
        assert variant["interval"] == pytest.approx(tuple(test.confidence_interval()))
    # The blocks start as the identity, so the same first loss means the same batch and embedding.
    firsts = [column(Path("out", v["runs"][1]), "train_loss")[0] for v in results["variants"]]
    assert len(set(firsts)) == 1
    out = capsys.readouterr().out
    assert out.strip() in Path("out/report.md").read_text("utf-8") and "Warning" not in out
    assert Path("out/loss.png").read_bytes().startswith(b"\x89PNG")

    train_command.main(words("--config out/gelu-seed2/config.toml --out again"))
    assert_same_run("out/gelu-seed2", "again")

    folders = [Path("out", folder) for variant in results["variants"] for folder in variant["runs"]]
    compare.main(words(*folders, "--out read"))
    read = json.loads(Path("read/results.json").read_text())
    assert [v.get("interval") for v in read["variants"]] == [
        v.get("interval") for v in results["variants"]
    ]


@pytest.mark.slow
def test_it_continues_adds_seeds_and_refuses_other_settings(text):
    shutil.copy(text, "a.txt")
    flags = "a.txt", "--ffn swiglu relu --seeds 2"
    with ctrl_c(at=2, seed=1), pytest.raises(SystemExit, match="130"):
        run(*flags)
    assert "has not finished" in refusal(compare.main, words("out/swiglu-seed0 out/swiglu-seed1"))
    run(*flags)
    train_command.main(words("--config out/swiglu-seed1/config.toml --out again"))
    assert_same_run("out/swiglu-seed1", "again")

    before = stamps()
    assert len(run(*flags, "--seeds 3")["variants"][1]["runs"]) == 3
    assert before.items() < stamps().items()
    assert re.search(r"--steps of swiglu-seed\d was 6, not 7", refusal(run, *flags, "--steps 7"))
    Path("a.txt").write_text(prose(9000, seed=9), encoding="utf-8")
    assert "the text of swiglu-seed" in refusal(run, *flags)


def test_other_tokenizers_are_compared_in_bits_a_byte_with_warnings(text, capsys):
    Path("small.txt").write_text(prose(1000), encoding="utf-8")
    results = run("small.txt", "--vary vocab-size=310,400 --seeds 1 --steps 12")
    base, other = results["variants"]
    assert other["difference"] == other["val_bpb"][0] - base["val_bpb"][0]
    out = capsys.readouterr().out
    for said in "bits a byte", "cannot tell (one seed)", "parameters differ", "overfitting":
        assert said in out


@pytest.mark.slow
def test_a_diverged_run_does_not_stop_the_others(text):
    results = run(text, "--optimizer adamw --vary lr=0.003,1e30,0.001 --seeds 2")
    _, diverged, fine = results["variants"]
    assert (diverged["verdict"], diverged["val_loss"]) == ("diverged", [None, None])
    assert fine["interval"]


@pytest.mark.slow
def test_each_variant_gets_its_best_rate_from_a_seed_that_is_not_reported(text):
    results = run(text, "--vary optimizer=muon,adamw --lrs 1e-6 0.01 1e30 --seeds 1")
    assert [variant["lr"] for variant in results["variants"]] == [0.01, 0.01]
    tuned_on = {read_run_settings(folder).seed for folder in Path("out/tuning").iterdir()}
    assert tuned_on.isdisjoint(results["variants"][0]["seeds"]) and len(tuned_on) == 1


def test_existing_runs_get_every_difference_named_as_plain_text(text, capsys):
    odd = Path(shutil.copy(text, "a|b $x^$ <i>.txt"))
    train(text, "a", "--steps 3")
    train(odd, "b", "--steps 3 --kv-heads 1 --save-every 2")
    capsys.readouterr()
    compare.main(words("--out out a b"))
    out = capsys.readouterr().out
    assert "kv_heads (2, 1)" in out and "save_every" in out and r"a\|b \$x^\$ \<i\>.txt" in out
    Path("other.txt").write_text(prose(9000, seed=9), encoding="utf-8")
    compare.main(words("a", train("other.txt", "c", "--steps 3")))
    assert "the held-out texts differ" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ffn swiglu", "two variants"),
        ("--ffn swiglu swiglu", "repeats"),
        ("--ffn swiglu tanh", "tanh is not one of"),
        ("--vary kv-head=1,2", "did you mean kv_heads"),
        ("--vary kv-heads=1,4", "does not divide"),
        ("--vary kv-heads", "must read like"),
        ("--vary seed=1,2", "cannot change --seed"),
        ("--vary context=8,99999", "too few"),
        ("--seeds 0", "--seeds"),
        ("--processes 0", "--processes"),
        ("--within 0", "a margin above 0"),
        ("--within 0.1 --seeds 1", "two --seeds"),
        ("--across ffn=relu,glu", "which another flag already does"),
        ("--across steps=3,3", "repeats"),
        ("--across steps=3,0", "--steps must be at least 1"),
        ("--lrs auto 0.1", "either auto or learning rates"),
    ],
)
def test_a_bad_comparison_is_refused_before_any_run(text, flags, cause):
    assert cause in refusal(run, text, flags)
    assert not Path("out").exists()


@pytest.mark.slow
def test_no_run_falls_back_to_eager_when_earlier_ones_have_compiled(text, monkeypatch):
    import torch._dynamo

    graphs = []
    compile_with = torch.compile

    def backend(graph, inputs):  # the real tracer and cache, without the slow code generator
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **options: compile_with(f, backend=backend))
    with torch._dynamo.config.patch(recompile_limit=1):
        run(text, "--compile on --seeds 1")
    assert sum("cross_entropy" in graph.code for graph in graphs) == 3


@pytest.mark.slow
def test_across_makes_a_comparison_of_each_cell_and_trains_only_what_is_new(text, capsys):
    flags = "--ffn swiglu gelu --seeds 2 --across"
    results = run(text, flags, "steps=8,3")
    assert [cell["settings"] for cell in results["cells"]] == [{"steps": 8}, {"steps": 3}]
    for cell in results["cells"]:
        folder = Path("out", cell["folder"])
        own = json.loads((folder / "results.json").read_text())["variants"][1]
        assert cell["variants"][0]["interval"] == own["interval"]
        assert column(folder / own["runs"][0], "step")[-1] == cell["settings"]["steps"]
    out, err = capsys.readouterr()
    assert "Across steps, gelu minus swiglu" in out and "from 3 to 8" in out
    assert err.count("\ntext  ") + err.startswith("text  ") == 1
    longer = re.search(r"To check:\s+(.*)", out)[1]
    assert longer.count("--across") == 1 and re.search(r"--across steps=8,\d+,\d+$", longer)
    before = {p: p.stat().st_mtime_ns for p in Path("out").rglob("model.safetensors")}
    assert len(run(text, flags, "steps=8,3,5")["cells"]) == 3
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert "holds another comparison" in refusal(run, text, flags, "steps=8,3 --optimizer adamw")


@pytest.mark.slow
def test_a_report_states_its_setup_and_a_command_that_checks_early_training(text, capsys):
    setup = run(text, "--ffn swiglu gelu --seeds 1")["setup"]
    assert (setup["tokens"], setup["optimizer"], setup["precision"]) == ("1,536", "muon", "fp32")
    assert (
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
        in setup["version"]
    )
    longer, repeat = re.findall(r"^    \S+ \S+ (.*)", capsys.readouterr().out, re.MULTILINE)
    before = stamps()
    compare.main(shlex.split(repeat))
    assert stamps() == before
    capsys.readouterr()
    compare.main([*shlex.split(longer), "--dry-run"])
    shares = re.findall(r"([\d.]+) tokens for each parameter", capsys.readouterr().out)
    assert float(shares[0]) < 10 <= float(shares[-1])


@pytest.mark.slow
def test_lrs_auto_searches_and_no_rate_is_best_if_all_diverge(text, capsys):
    results = run(text, "--ffn swiglu gelu --lrs auto --seeds 1")
    trials = {
        read_run_settings(folder).lr: column(folder, "val_loss")[-1]
        for folder in Path("out/tuning").glob("gelu*")
    }
    assert min(trials) < results["variants"][1]["lr"] == min(trials, key=trials.get) < max(trials)
    assert results["variants"][1]["trials"] == {str(lr): loss for lr, loss in trials.items()}
    out = capsys.readouterr().out
    assert all(f"gave {loss:.4f}" in out for loss in trials.values())
    shutil.rmtree("out")
    run(text, "--ffn swiglu gelu --lrs 1e29 1e30 --seeds 1")
    out = capsys.readouterr().out
    assert "No learning rate worked for gelu" in out and "best learning rate" not in out


@pytest.mark.slow
def test_other_training_text_gets_no_verdict_unless_it_is_what_varies(text, capsys):
    Path("val.txt").write_text(prose(1000, seed=5)[::-1], encoding="utf-8")  # in neither text
    for ffn, seed in ("swiglu", 1), ("gelu", 2):
        Path("a.txt").write_text(prose(9000, seed), encoding="utf-8")
        for number in "01":
            train(
                "a.txt", ffn + number, "--val-data val.txt --steps 2 --ffn", ffn, "--seed", number
            )
    compare.main(words("swiglu0 swiglu1 gelu0 gelu1 --out read"))
    gelu = json.loads(Path("read/results.json").read_text())["variants"][1]
    assert (gelu["verdict"], gelu["interval"]) == ("cannot tell", None)
    assert "the training texts differ" in capsys.readouterr().out
    varied = run(text, f"--val-data val.txt --seeds 2 --vary data=a.txt,{text}")["variants"][1]
    assert varied["interval"]


@pytest.mark.slow
def test_size_and_minutes_choose_once_for_all_variants_and_for_good(text):
    flags = "--ffn swiglu gelu --seeds 1 --minutes 0.01 --context 16 --batch-size 8 --size 0.1M"
    flags += " --lr 0.02 --processes 1"
    compare.main(words(flags, "--data", text))
    runs = [read_run_settings(folder) for folder in Path("runs").rglob("*-seed0")]
    assert runs[0].differences(runs[1]) == ["ffn", "out"]
    before = {p: p.stat().st_mtime_ns for p in Path("runs").rglob("model.safetensors")}
    compare.main(words(flags, "--data", text))
    assert before == {p: p.stat().st_mtime_ns for p in Path("runs").rglob("model.safetensors")}
    compare.main(words(flags, "--data", text, "--size 0.2M --out", next(Path("runs").iterdir())))
    assert len(list(Path("runs").rglob("*-seed0"))) == 4


@pytest.mark.slow
def test_across_size_gives_each_cell_its_size(text):
    flags = "--ffn swiglu gelu --seeds 1 --steps 1 --batch-size 2 --across size=0.3M,100k --out out"
    flags += " --lr 0.02 --processes 1"
    compare.main(words(flags, "--data", text))
    cells = json.loads(Path("out/results.json").read_text())["cells"]
    for cell, size in zip(cells, (3e5, 1e5), strict=True):
        variants = json.loads(Path("out", cell["folder"], "results.json").read_text())["variants"]
        assert [v["parameters"] for v in variants] == pytest.approx([size] * 2, rel=0.15)


@pytest.mark.slow
def test_within_adds_seeds_only_for_the_variants_that_are_unsettled(text, capsys):
    _, same, worse = run(text, "--vary lr=0.02,0.020001,0.0001 --seeds 2 --within 0.01")["variants"]
    assert (same["verdict"], worse["verdict"]) == ("equal", "worse")
    assert -0.01 < same["interval"][0] < same["interval"][1] < 0.01
    assert (
        len(same["runs"]) == 2 < len(worse["runs"])
        and "equal (within 0.01" in capsys.readouterr().out
    )


def test_a_finished_model_is_freed(text, monkeypatch):
    models, watch = [], train_command.watch

    def watched(run, on_step):
        assert all(model() is None for model in models)
        models.append(weakref.ref(run.model))
        return watch(run, on_step)

    monkeypatch.setattr(train_command, "watch", watched)
    run(text, "--ffn swiglu gelu --seeds 1 --precision bf16")
    assert len(models) == 4  # Each variant has a trial step and a run.


def test_a_pair_takes_one_micro_batch_size(text, monkeypatch):
    def roomy_for_gelu(settings, *_, **__):
        return settings.micro_batch_size or (8 if settings.ffn == "gelu" else 2)

    monkeypatch.setattr("runtime.memory.micro_batch_size", roomy_for_gelu)
    run(text, "--ffn swiglu gelu --seeds 1")
    assert [read_run_settings(f).micro_batch_size for f in Path("out").glob("*-seed0")] == [2, 2]


@pytest.mark.slow
def test_one_failed_run_loses_no_other_and_processes_give_the_same_losses(text):
    Path("out/swiglu-seed0").mkdir(parents=True)
    Path("out/swiglu-seed0/loss.png").write_text("mine")
    flags = "--ffn swiglu gelu --seeds 2"
    assert "swiglu-seed0: " in refusal(run, text, flags, "--processes 2")
    assert len(stamps()) == 3
    shutil.move("out", "pooled")
    run(text, flags)
    assert_same_run("out/gelu-seed1", "pooled/gelu-seed1")


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL]
)
@pytest.mark.slow
def test_a_signal_leaves_no_process_behind_and_the_runs_saved(text, number):
    flags = (
        "--lr 0.02 --steps 99999 --compile off --processes 2 --save-every 99999 --out out --data"
    )
    process = start(ROOT / "compare.py", *QUICK, flags, text)
    for name in "swiglu", "geglu":
        wait_for_step(f"out/{name}-seed0", 2, process)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    assert "Traceback" not in finish(process, succeeds=False)[1]  # Its children hold that pipe too.
    psutil.wait_procs(children, 5)
    assert len(children) == 2 == len(stamps())
    assert all(not c.is_running() or c.status() == psutil.STATUS_ZOMBIE for c in children)


@pytest.mark.slow
def test_under_a_launcher_it_gives_the_same_report_once(text):
    flags = "--ffn swiglu gelu --seeds 1 --lr 0.02"
    out, _ = finish(start(torchrun(), ROOT / "compare.py", *QUICK, flags, "--out two --data", text))
    two = json.loads(Path("two/results.json").read_text())["variants"][1]
    assert (
        out.count("| gelu") == 1 and two["val_loss"] == run(text, flags)["variants"][1]["val_loss"]
    )


@pytest.mark.parametrize("damage", ["loss", "line"])
def test_a_damaged_log_gets_no_verdict(text, damage):
    run(text, "--ffn swiglu gelu --seeds 1")
    shutil.rmtree("out/gelu-seed0/best")
    log, loss = Path("out/gelu-seed0/metrics.jsonl"), column("out/gelu-seed0", "val_loss")[-1]
    log.write_text(
        log.read_text().replace(*(repr(loss), "1.5") if damage == "loss" else (": 2,", ""))
    )
    assert "damaged" in refusal(run, text, "--ffn swiglu gelu --seeds 1")


@pytest.mark.parametrize(("name", "values"), [("micro_batch_size", (2, 8)), ("max_epochs", (1, 2))])
def test_what_a_pair_otherwise_shares_can_be_varied(text, name, values):
    spec = f"--vary {name}={values[0]},{values[1]}"
    runs = [v["runs"][0] for v in run(text, spec, "--seeds 1 --max-bytes 600")["variants"]]
    first, second = (read_run_settings(Path("out", folder)) for folder in runs)
    assert first.differences(second) == ["steps" if name == "max_epochs" else name, "out"]
