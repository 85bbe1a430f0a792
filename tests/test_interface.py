"""A program written against a release keeps working.

interface.txt has a line for each released name: its module, then its arguments in order. An
argument that ends in = may be left out.
"""

import importlib
import inspect
from contextlib import ExitStack, suppress
from functools import reduce
from pathlib import Path

import pytest
from helpers import ROOT, TINY, assert_same_run, train, words

import legacy


@pytest.mark.parametrize("listing", sorted(ROOT.glob("tests/formats/*/interface.txt")))
def test_every_released_name_keeps_its_import_path_and_arguments(listing):
    for line in listing.read_text().splitlines():
        full, *before = line.split()
        module, name = full.split(":")
        thing, now = reduce(getattr, name.split("."), importlib.import_module(module)), []
        with suppress(TypeError, ValueError):  # properties and exceptions have no signature
            now = list(inspect.signature(thing).parameters.values())
        for place, argument in enumerate(before):
            (same,) = (p for p in now if p.name == argument.rstrip("="))
            assert same.kind >= same.VAR_POSITIONAL or now.index(same) == place, full
        needed = {p.name for p in now if p.default is p.empty and p.kind < p.VAR_POSITIONAL}
        assert needed <= set(before), full


@pytest.mark.parametrize("old", legacy.MOVED)
def test_every_row_of_the_table_leads_to_what_it_names(old):
    (module, _, name), (home, _, renamed) = old.partition(":"), legacy.MOVED[old].partition(":")
    found, expected = map(importlib.import_module, (module, home))
    assert getattr(found, name) is vars(expected)[renamed or name] if name else found is expected


def test_the_wrappers_do_what_the_released_functions_did(text, trained):
    from runtime.checkpoint import Checkpoint, read_facts, save
    from runtime.options import resumed

    from compare import Flags, choices, describe_plan, plan_variants
    from configs.flags import parse_train_flags
    from runtime.generation import Sampling, generate

    assert choices("kv-heads=1,2")[0] == ("kv_heads=1", ["--kv-heads", "1"])
    variants = plan_variants(Flags(ffn=("relu", "glu")), words(TINY, "--data", text))
    assert describe_plan(variants, (), 1)["--ffn of glu"] == "glu"
    start, settings = parse_train_flags(words("--config a --dim 9"), variants["glu"])
    assert (start.config, settings.dim, settings.ffn) == ("a", 9, "glu")
    assert resumed(["--steps", "200"], trained).steps == 200
    saved = Checkpoint.open(trained)
    save(Path("copy"), saved.load(), saved.tokenizer, facts={"step": 7})
    assert read_facts(Path("copy/model.safetensors"))["step"] == 7
    rows = generate(saved.load(), [5, 6], Sampling(max_new_tokens=4, num_samples=3))
    assert [len(row) for row in rows] == [3] * 4


def test_a_forwarded_module_is_the_module_itself():
    from runtime import checkpoint as forwarded
    from runtime.store import checkpoint

    assert forwarded is checkpoint is importlib.import_module("runtime.checkpoint")


def test_a_program_that_assembles_the_released_parts_trains_as_the_command_does(text):
    from runtime.options import read_options
    from runtime.run import Run

    from runtime.job import Job
    from train import Trainer

    settings, _ = read_options(words(TINY, "--steps 3 --out parts --data", text))
    with ExitStack() as stack:
        run = Run(settings, False, Job(settings.device, settings.precision), stack)
        assert sum(p.numel() for p in run.model.parameters()) == run.record["parameters"]
        Trainer(run).fit(lambda step, figures: None)
    assert_same_run("parts", train(text, "whole", "--steps 3"))
