"""A program written against a release keeps working.

interface.txt has a line for each released name: its module, then its arguments in order. An
argument that ends in = may be left out.
"""

import importlib
import inspect
from contextlib import ExitStack, suppress
from functools import reduce

import pytest
from helpers import ROOT, TINY, assert_same_run, train, words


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
