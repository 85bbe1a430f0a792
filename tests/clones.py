"""A copy of the project to edit, as a researcher would, and to run the real commands in."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import forked
import pytest
from helpers import ROOT, TINY, column, copy_project, words

# Greedy text and the held-out loss, from nothing but the forward pass of the clone's model.py.
PLAIN = """
import json, sys, torch
from data.corpus import prepare
from runtime.store.checkpoint import Checkpoint
from runtime.store.folder import read_run_settings
from pathlib import Path
saved = Checkpoint.open("run")
model, tokenizer = saved.load(), saved.tokenizer
ids = [tokenizer.line_end, *tokenizer.encode("A heron")]
for _ in range(26):
    ids.append(model(torch.tensor([ids]))[0, -1].argmax().item())
val = prepare(read_run_settings(Path("run")), tokenizer).val
text, nats = torch.from_numpy(val.read(0, val.count)), 0
for first in range(0, len(text) - 1, 32):
    window = text[first : first + 33]
    logits = model(window[None, :-1])[0]
    nats += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
count = sum(p.numel() for p in model.parameters())
print(json.dumps(["".join(map(tokenizer.decoder(), ids[1:])), nats / (len(text) - 1), count]))
"""


class Clone:
    def __init__(self, text):
        self.root, self.small = copy_project("clone"), words(TINY, "--data", text)

    def edit(self, *pairs, file="model.py"):
        source = (self.root / file).read_text("utf-8")
        for old, new in pairs:
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        (self.root / file).write_text(source, "utf-8")

    def revert(self):
        shutil.copy(ROOT / "model.py", self.root)

    def run(self, script, *flags):
        done = forked.python(words(self.root / f"{script}.py", *flags))
        assert done.code == 0, done.err
        return done

    def refusal(self, script, *flags):
        done = forked.python(words(self.root / f"{script}.py", *flags))
        assert done.code == 1 and "Traceback" not in done.err, done.err
        return done.err.rpartition("error: ")[2]

    def train(self, *flags):
        return self.run("train", self.small, *flags)

    def compare(self, *flags):
        rate = "" if "--lrs" in words(*flags) else "--lr 0.02"  # Tuning has tests of its own.
        return self.run(
            "compare",
            self.small,
            "--steps 3 --layers 1 --seeds 1 --processes 1 --no-multiplier",
            rate,
            *flags,
        )

    def assert_commands_run_the_plain_model(self):
        (self.root / "plain.py").write_text(PLAIN)
        text, loss, count = json.loads(self.run("plain").out)
        greedy = "run --temperature 0 --max-new-tokens 26", ["--prompt", "A heron"]
        assert self.run("sample", *greedy).out == text + "\n"
        scored = json.loads(self.run("eval", "run --json").out)["val_loss"]
        assert scored == min(column("run", "val_loss")) == pytest.approx(loss, rel=1e-5)
        assert json.loads(Path("run/run.json").read_text())["parameters"] == count
        return count

    def git(self, *words):
        identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
        return subprocess.check_output(["git", *identity, *words], cwd=self.root, text=True)

    def commit(self):
        for step in ["init", "-q"], ["add", "."], ["commit", "-qm", "test"]:
            self.git(*step)

    def follow(self, heading):
        """Make the edits and run the commands of a section of the page on changing the model."""
        page = (ROOT / "docs/changing-the-model.md").read_text("utf-8")
        section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
        blocks = re.findall(r"```(diff|sh)\n(.*?)```", section, re.DOTALL)
        assert {kind for kind, _ in blocks} == {"diff", "sh"}
        for kind, block in blocks:
            lines = block.splitlines(keepends=True)
            if kind == "diff":
                file = lines.pop(0).split()[1] if lines[0].startswith("--- ") else "model.py"
                sides = ["".join(x[1:] or x for x in lines if x[0] != out) for out in "+-"]
                self.edit(sides, file=file)
                continue
            for _, script, *flags in (line.partition("#")[0].split() for line in lines):
                if script == "compare.py":
                    self.compare(flags, "--out out")
                else:
                    self.train(flags, "--steps 20 --out run")
        results = Path("out/results.json")
        return json.loads(results.read_text())["variants"] if results.exists() else None
