"""The patches in docs/ideas/ apply to today's model.py, and every command then runs them."""

import json
from pathlib import Path

import pytest
from helpers import ROOT, column

PATCHES = sorted(ROOT.glob("docs/ideas/*.patch"))


@pytest.mark.parametrize("patch", PATCHES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_patch_applies_trains_and_samples_with_the_cache(clone, patch):
    clone.git("init", "-q")
    clone.git("apply", patch)
    said = clone.train("--out run --steps 20 --eval-every 10").err
    assert "KVCache" not in said and "Warning" not in said
    first, *_, last = column("run", "train_loss")
    assert last < first - 0.5
    assert json.loads(Path("run/best/config.json").read_text())["model_type"] == "nanoglu"
    clone.assert_commands_run_the_plain_model()


@pytest.mark.slow
def test_the_convolution_needs_its_state_in_the_cache(clone):
    clone.git("init", "-q")
    clone.git("apply", ROOT / "docs/ideas/canon.patch")
    clone.edit(("recent.copy_(padded[:, -3:])", "pass"))
    assert "sampling goes without one" in clone.train("--out run --steps 20").err
