"""The model's code: building from it, telling one version from another, and a run's copy of it."""

import ast
import hashlib
import inspect
import itertools
import random
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

import model as definition
from data._layout import CODE
from data.files import write_whole
from model import Llama, ModelConfig, _draw

SOURCE = Path(definition.__file__).read_text("utf-8-sig")  # now, since it may be edited meanwhile
STOCK = "stock"  # also what runs and comparisons mean that name no code
STOCK_DIGEST = "569b5f1cb0aa"  # of model.py as released; change it along with that file's code


def build(model_class: type[Llama], config: ModelConfig, seed: int | None) -> Llama:
    """A model whose every parameter follows from the seed, whichever constructor drew it."""
    seen: Counter[str] = Counter()

    def reseed(parent: object, name: str, module: object) -> None:
        # After each finished module, so that what one FFN draws does not shift the others' draws.
        place = f"{type(parent).__name__}.{name}"
        seen[place] += 1
        key = random.Random(f"{seed} {place} {seen[place]}").getrandbits(32)
        torch.default_generator.manual_seed(key)

    with (
        torch.random.fork_rng([]),
        nn.modules.module.register_module_module_registration_hook(reseed),
        Unset(seed is not None),
    ):
        reseed(None, "", None)
        model = model_class(config, seed)
    for name, parameter in model.named_parameters():
        if seed is not None and parameter.isnan().all():
            _draw(parameter, name, seed)
    return model


class Unset(torch.overrides.TorchFunctionMode):
    """Fills torch.empty with NaN, to show which parameters nothing has given values."""

    def __init__(self, active: bool):
        super().__init__()
        self.active = active

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        unset = self.active and func in (torch.empty, torch.empty_like)
        return result.fill_(torch.nan) if unset and result.is_floating_point() else result


def source_of(model_class: type[Llama]) -> str:
    """model.py, followed by the subclasses that lead to `model_class`."""
    parts = [SOURCE]
    for subclass in (c for c in reversed(model_class.__mro__) if c not in Llama.__mro__):
        text = f"class {subclass.__name__}: ...  # Python kept no source for it\n"
        with suppress(OSError, TypeError):
            text = inspect.getsource(subclass)
        parts.append(text if text[0].strip() else f"if True:\n{text}")
    return "\n\n".join(parts)


def version_of(model_class: type[Llama] = Llama) -> str:
    """A digest of the code, which its comments, docstrings and layout leave alone."""
    tree = ast.parse(source_of(model_class))
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                line
                for line in body
                if not (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))
            ]
    digest = hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:12]
    return STOCK if digest == STOCK_DIGEST else digest


def keep_copy(run: Path, model_class: type[Llama]) -> None:
    """For people to read. Code that a resume brings goes beside it, as model-2.py and so on."""
    source = source_of(model_class).encode()
    for number in itertools.count(1):
        path = run / (CODE if number == 1 else CODE.replace(".", f"-{number}."))
        if not path.exists():
            write_whole(path, source)
        if path.read_bytes() == source:
            return
