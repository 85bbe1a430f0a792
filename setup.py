"""Builds the package. Everything else about it stands in pyproject.toml.

In a clone the files import each other plainly, as in `from model import Llama`. Installed, those
names would clash with a user's own. So the build puts the files under `nanoglu/`, and writes that
name before their imports.
"""

import re
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

OURS = (
    "model",
    "train",
    "sample",
    "eval",
    "compare",
    "export",
    "analysis",
    "common",
    "configs",
    "data",
    "runtime",
)
SOURCES = [
    path
    for name in (*OURS, "nanoglu")
    for pattern in (f"{name}.py", f"{name}/**/*.py", f"{name}/*.toml")
    for path in Path().glob(pattern)
]


class BuildUnderOneName(build_py):
    def get_source_files(self) -> list[str]:
        return [path.as_posix() for path in SOURCES]

    def run(self) -> None:
        if self.editable_mode:
            return
        names = "|".join(OURS)
        for path in SOURCES:
            code = re.sub(rf"(?m)^( *from )({names})\b", r"\1nanoglu.\2", path.read_text("utf-8"))
            code = re.sub(rf"(?m)^( *)(import ({names})( as \w+)?)$", r"\1from nanoglu \2", code)
            target = Path(self.build_lib, "nanoglu", path.as_posix().removeprefix("nanoglu/"))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(code, "utf-8")


setup(cmdclass={"build_py": BuildUnderOneName})
