"""Does compare.py --against give a verdict exactly where an edit deserves one?

python -m benchmarks.calibration [NAME ...] [flags of compare.py]

Each edit goes on a clone of the last commit. The same command continues where it was interrupted.
"""

import json
import subprocess
import sys
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from analysis.comparing.judge import UNDETECTED
from analysis.comparing.report import RESULTS, markdown_table
from common.messages import ROOT


class Edit(NamedTuple):
    old: str = ""
    new: str = ""
    verdict: str = UNDETECTED  # the right one
    file: str = "model.py"


NORM = "x * torch.rsqrt(mean_square + self.eps) * self.weight"
FORWARD = "    def forward(self, x: Tensor) -> Tensor:\n        if not self.gated:\n"
# The same matrices as a stack of bare parameters, the way that a mixture of experts holds them.
STACKED = """    def stack(self) -> None:
        self.first = nn.Parameter(self.gate_up_proj.weight.detach().unflatten(0, (2, -1)))
        self.second = nn.Parameter(self.down_proj.weight.detach().T.contiguous())
        del self.gate_up_proj, self.down_proj
        self.forward = lambda x: (F.silu(x @ self.first[0].T) * (x @ self.first[1].T)) @ self.second

"""
START = "            self.initialize(seed)\n"
ONES = "nn.Parameter(torch.ones(size or config.dim))"
KERNEL = "    return _scaled_dot_product_attention(q, k, v, mask)\n"
SOFTMAX = """    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return (q @ k.mT / q.shape[3] ** 0.5).masked_fill(~mask, -math.inf).softmax(-1) @ v
"""
ROTATE = "x * cos + torch.cat([-b, a], -1) * sin"
COMPLEX = "torch.complex(a.float(), b.float()) * (cos + 1j * sin.float()).chunk(2, -1)[0]"
LOSS = "F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())"
EDITS = {
    "SiLU written out": [Edit("Variant(F.silu, True,", "Variant(lambda z: z * z.sigmoid(), True,")],
    "RMSNorm by division": [Edit(NORM, "self.weight * x / (mean_square + self.eps).sqrt()")],
    "a gain of 1 + weight": [
        Edit(ONES, ONES.replace("ones", "zeros")),
        Edit(NORM, NORM.replace("self.weight", "(1 + self.weight)")),
    ],
    "the softmax written out": [Edit(KERNEL, SOFTMAX)],
    "RoPE in complex numbers": [
        Edit(f"return {ROTATE}", f"z = {COMPLEX}\n    return torch.cat([z.real, z.imag], -1).to(x)")
    ],
    "RoPE from position 7 on": [Edit("positions * frequencies", "(positions + 7) * frequencies")],
    "the scale moved from k to q": [Edit("attend(q, k, v).", "attend(3 * q, k / 3, v).")],
    "gate and up swapped": [Edit("gate, up = self", "up, gate = self")],
    "the loss by logsumexp": [
        Edit(LOSS, "F.nll_loss(shifted.flatten(0, 1), targets.flatten())"),
        Edit(
            "        # The mean of -log",
            "        shifted = logits.float() - logits.float().logsumexp(-1, True)\n"
            "        # The mean of -log",
        ),
    ],
    "stacked bare parameters": [
        Edit(FORWARD, STACKED + FORWARD),
        Edit(START, START + "        for layer in self.layers:\n            layer.mlp.stack()\n"),
    ],
    "gated attention": [Edit(file="docs/ideas/gated-attention.patch", verdict="better")],
    "no RoPE": [Edit("positions * frequencies", "0 * positions * frequencies", "worse")],
    "a window of 2": [Edit(".tril(S - T)", ".tril(S - T).triu(S - T - 1)", "worse")],
    "NAdam for Muon": [
        Edit(
            "make_optimizer(model, settings)",
            "torch.optim.NAdam(model.parameters(), settings.lr)",
            "worse",
            "train.py",
        )
    ],
}


def apply(edits: list[Edit], clone: Path) -> None:
    for edit in edits:
        path = clone / edit.file
        if path.suffix == ".patch":
            subprocess.run(["git", "apply", path], cwd=clone, check=True)
            continue
        source = path.read_text("utf-8")
        if source.count(edit.old) != 1:
            sys.exit(f"{edit.file} does not have this exactly once: {edit.old}")
        path.write_text(source.replace(edit.old, edit.new), "utf-8")


def judge(name: str, flags: list[str]) -> dict:
    out = Path("runs/calibration", name.replace(" ", "-"))
    if not (out / RESULTS).exists():
        with TemporaryDirectory() as clone:
            subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
            apply(EDITS[name], Path(clone))
            command = [sys.executable, f"{clone}/compare.py", "--against", "HEAD"]
            command += "--no-multiplier", *flags
            subprocess.run([*command, "--out", str(out)], stdout=sys.stderr, check=True)
    return json.loads((out / RESULTS).read_text("utf-8"))["variants"][1]


def main() -> None:
    names = list(takewhile(lambda word: not word.startswith("-"), sys.argv[1:]))
    rows, wrong = [["Edit", "Difference", "95% interval", "Verdict", "Right verdict"]], 0
    for name in names or EDITS:
        found, right = judge(name, sys.argv[1 + len(names) :]), EDITS[name][0].verdict
        interval = "{:+.4f} to {:+.4f}".format(*found["interval"])
        rows.append([name, f"{found['difference']:+.4f}", interval, found["verdict"], right])
        if not found["verdict"].startswith(right):
            wrong += 1
    print(markdown_table(rows))
    sys.exit(f"{wrong} of these verdicts are wrong" if wrong else 0)


if __name__ == "__main__":
    main()
