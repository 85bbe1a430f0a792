"""The README's commands, in its order, at a tiny size."""

import importlib
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, TINY, column, finish, prose, start, torchrun, words

from benchmarks import study

README = (ROOT / "README.md").read_text("utf-8")
COMMANDS = [
    shlex.split(line, comments=True)
    for block in re.findall(r"```sh\n(.*?)```", README, re.DOTALL)
    for line in block.splitlines()
]
SMALL = words(TINY, "--steps 4 --max-bytes 30000")


@pytest.mark.slow
def test_every_command_runs(capsys):
    Path("book.txt").write_text(prose(20_000), encoding="utf-8")
    for program, *rest in COMMANDS:
        match [program, *rest]:
            case ["make", "train", given]:
                flags = words(given.removeprefix("ARGS="), "--data book.txt")
                importlib.import_module("train").main(flags + SMALL)
            case ["make", target]:
                subprocess.run(["make", "-n", "-C", ROOT, target], check=True)
            case ["source", ".venv/bin/activate"]:
                pass
            case ["python" | ".venv/bin/python", script, *flags]:
                verb = script.removesuffix(".py")
                starts_runs = verb in ("train", "compare") and "--resume" not in flags
                small = SMALL * starts_runs + words("--seeds 2 --processes 1") * (verb == "compare")
                if "--prepare-only" in flags:
                    small += words("--data book.txt")
                importlib.import_module(verb).main(flags + small)
            case ["torchrun", "--standalone", "--nproc_per_node", _, script, *flags]:
                finish(start(torchrun(), ROOT / script, flags, SMALL, "--data book.txt --out two"))
            case _:
                pytest.fail(f"no way to try: {program} {rest}")
    assert column("runs/swiglu-1", "step") == column("two", "step") == [1, 2, 3, 4]
    assert "95% interval" in capsys.readouterr().out
    assert Path("model.gguf").stat().st_size


def test_the_studys_page_has_the_tables_of_its_stored_results():
    shutil.copytree(ROOT / "docs/study", "study", ignore=shutil.ignore_patterns("*.png"))
    page = (ROOT / "docs/ffn-study.md").read_text("utf-8")
    stale, slots = re.subn(r"(?s)(<!-- made: \w+ -->).*?(?=<!-- end -->)", r"\1stale", page)
    Path("ffn-study.md").write_text(stale, "utf-8")
    study.main(["--docs", "."])
    assert slots == 2 and Path("ffn-study.md").read_text("utf-8") == page
    assert Path("study/difference.png").stat().st_size


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                heading.lower().replace(" ", "-").replace("'", "").strip("?")
                for heading in headings
            ]
