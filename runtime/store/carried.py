"""The code that a checkpoint carries: writing it and, only with --trust-code, running it."""

import ast
import builtins
import inspect
import re
import symtable
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from common.files import RECORD
from common.messages import UserError, digest, listed, note_once
from model import Llama

MODEL_SOURCE = Path(inspect.getfile(Llama)).read_text("utf-8-sig")  # The user may go on editing.
WRAPPER = Path(__file__).with_name("modeling_nanoglu.py")  # It runs only in transformers.
# Before a subclass, which was written beside `import nanoglu`.
PRELUDE = "import types\n\nnanoglu = types.SimpleNamespace(**globals())\n"
TRUST = (
    "--trust-code, or trust_code=True in Python, opens it with the model.py that it carries. That "
    "runs its code on this machine, so give it only if you trust where it came from"
)


def source_of(model_class: type[Llama]) -> str:
    """model.py, followed by the subclasses that lead to `model_class`."""
    parts = [MODEL_SOURCE]
    for subclass in reversed(model_class.__mro__):
        if subclass in Llama.__mro__:
            continue
        if len(parts) == 1:
            parts.append(PRELUDE)
        text = f"class {subclass.__name__}: pass  # Python kept no source for it.\n"
        with suppress(OSError, TypeError):
            text = inspect.getsource(subclass)
        # A class from inside a function is indented, and needs a block around it to parse.
        parts.append(text if text[0].strip() else f"if True:\n{text}")
    return "\n\n".join(parts)


def files_to_carry(model: Llama) -> dict[str, bytes]:
    """For a model that is no Llama. A note says what else it needs, and will not have."""
    source = source_of(type(model))
    if lacking := _lacking(source, model):
        note_once(
            f"warning: the checkpoint does not carry {listed(lacking)}, which its model.py needs; "
            "it opens elsewhere only if that is in model.py"
        )
    return {"model.py": source.encode(), WRAPPER.name: WRAPPER.read_bytes()}


def _lacking(source: str, model: Llama) -> list[str]:
    """The user's own modules that the source imports, and the names that it does not define."""
    lacking, libraries = [], {Path(sysconfig.get_path(kind)) for kind in ("purelib", "platlib")}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            name = getattr(node, "module", None) or node.names[0].name
            module = sys.modules.get(name := name.partition(".")[0])
            place = getattr(module, "__file__", None) or next(
                iter(getattr(module, "__path__", [])), ""
            )
            is_library = name in sys.stdlib_module_names or not libraries.isdisjoint(
                Path(place).parents
            )
            if not is_library and name != "torch":
                lacking.append(f"the module {name}")
    tables = [top := symtable.symtable(source, "model.py", "exec")]
    defined = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    for table in tables:
        tables += table.get_children()
        used = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
        lacking += (f"the name {name}" for name in sorted(used - defined - {*dir(builtins)}))
    if not re.search(rf"""["']{re.escape(model.config.ffn)}["']""", source):
        lacking.append(f"the FFN {model.config.ffn}")
    return list(dict.fromkeys(lacking))


def run_carried(folder: Path) -> ModuleType | None:
    """A checkpoint's model.py, or else the newest one of its run, as a module of its own."""
    run = folder.resolve().parent
    paths = [folder / "model.py"]
    if (run / RECORD).exists():
        later = sorted(run.glob("model-*.py"), key=lambda path: (len(path.name), path.name))
        paths += *reversed(later), run / "model.py"
    if not (path := next(filter(Path.is_file, paths), None)):
        return None
    module = ModuleType(f"carried_model_{digest(str(path.resolve()))}_{len(sys.modules)}")
    sys.modules[module.__name__] = module  # Dataclasses look for it there.
    vars(module).update(__file__=str(path), nanoglu=module)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        raise UserError(f"{path} fails: {type(error).__name__}: {error}") from error
    return module
