"""`import nanoglu` in a clone. test_install.py has it installed."""

import os
import re
import signal
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from helpers import (
    ROOT,
    TINY,
    assert_same_run,
    column,
    copy_project,
    ctrl_c,
    log,
    prose,
    refusal,
    train,
)

import model
import nanoglu
import sample

_flags = TINY.replace("-", "_").split()
SMALL = {
    n[2:]: int(v) if v.isdigit() else v for n, v in zip(_flags[::2], _flags[1::2], strict=True)
}


def test_in_a_clone_its_modules_are_the_plain_ones():
    import nanoglu.model
    from nanoglu.runtime.store.checkpoint import Checkpoint

    assert Checkpoint is sys.modules["runtime.store.checkpoint"].Checkpoint
    assert nanoglu.model is model and nanoglu.Llama is model.Llama


def test_fit_trains_as_the_command_does_and_generate_gives_what_sample_prints(text, capsys):
    run = nanoglu.fit(data=text, ffn="geglu", steps=5, lr=1, **SMALL)
    assert run.folder == Path("runs/geglu-1").absolute() and run.metrics == log(run.folder)
    assert_same_run(run.folder, train(text, "command", "--ffn geglu --steps 5 --lr 1"))
    lm = nanoglu.load(run)
    assert lm.tokenizer.decode(torch.tensor(lm.tokenizer.encode("né ▁ 木"))) == "né ▁ 木"
    capsys.readouterr()
    sample.main([str(run.folder), "--prompt", "Once", "--max-new-tokens", "9", "--seed", "1"])
    assert lm.generate("Once", max_new_tokens=9, seed=1) + "\n" == capsys.readouterr().out
    assert len(nanoglu.fit(resume=run.folder, steps=7).metrics) == 7


def test_prepare_only_fills_the_cache_and_trains_nothing(text, cache):
    assert nanoglu.fit(data=text, prepare_only=True, **SMALL) is None
    assert list(cache.glob("*.tokens")) and not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"step": 3}, "did you mean steps"),
        ({"steps": "3"}, "steps must be of type int"),
        ({"data": []}, "data is empty"),
        ({"ffn": "none"}, "is not one of"),
        ({"model": torch.nn.Linear}, "subclass"),
    ],
)
def test_a_mistake_is_raised_before_any_work(flags, message):
    with pytest.raises(nanoglu.UserError, match=message):
        nanoglu.fit(**flags)
    assert not os.listdir()


def test_a_call_leaves_the_process_as_it_found_it(text):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        modes = torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()
        accelerate = dict(PartialState._shared_state), theirs.mixed_precision
        return handlers, modes, accelerate, torch.get_rng_state().tolist(), dict(os.environ)

    torch.use_deterministic_algorithms(False)
    PartialState._reset_state()
    AcceleratorState._reset_state()
    theirs = Accelerator(cpu=True, mixed_precision="bf16")
    with torch.no_grad():
        before = state()
        nanoglu.load(nanoglu.fit(data=text, steps=2, dropout=0.1, **SMALL)).generate("A", 3)
        assert state() == before


@pytest.mark.parametrize("signals", [1, 2])
def test_an_interrupt_raises_and_the_first_one_saves(text, signals):
    with ctrl_c(at=3, times=signals), pytest.raises(KeyboardInterrupt):
        nanoglu.fit(data=text, steps=6, out="run", **SMALL)
    assert Path("run/last/resume/3.safetensors").exists() == (signals == 1)
    nanoglu.fit(resume="run")
    assert_same_run("run", train(text, "whole", "--steps 6"))


def test_the_pages_examples_run_and_a_subclass_opens_only_as_itself(monkeypatch):
    fit, scope = nanoglu.fit, {}
    monkeypatch.setattr(nanoglu, "fit", lambda **flags: fit(**flags | SMALL | {"steps": 4}))
    Path("book.txt").write_text(prose(20_000), encoding="utf-8")
    for page in "README.md", "docs/python.md":
        for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S):
            exec(block, scope)
    folder, tempered = scope["run"].folder, scope["Tempered"]
    assert nanoglu.load(folder, model=tempered).model.scale.item() != 1
    assert "model=Tempered" in refusal(sample.main, [str(folder)])
    fit(resume=folder, model=tempered, steps=5)
    assert column(folder, "step") == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_the_notebook_runs_in_a_clone():
    docs = copy_project("clone") / "docs"
    book = nbformat.read(ROOT / "docs/example.ipynb", 4)
    book.cells[2].source += "\nsmall |= {'steps': 4, 'max_bytes': 50_000, 'device': 'cpu'}"
    nbclient.execute(book, cwd=docs)
    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert column(docs / "runs/swiglu-1", "val_loss") != column(docs / "runs/mishglu-1", "val_loss")
