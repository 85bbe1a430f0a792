"""Checkpoints, which are transformers folders: finding, reading and writing them."""

import json
import math
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from common.files import (
    BEST,
    LAST,
    SKETCH,
    is_hub_name,
    parsing,
    read_json,
    rename,
    write_whole,
)
from common.messages import UserError, few, note
from configs.settings import ADDED, Settings, flag
from data.borrowing import borrow_named
from data.hub import download
from data.overlap import Sketch
from data.published import read_tokenizer
from data.starting import with_start, without_start
from data.tokenizer import CONFIG, FILES, OwnTokenizer, Tokenizer
from model import Llama, ModelConfig
from runtime import checks
from runtime.memory import check_fit
from runtime.store.architectures import EDITED, SHAPE, read_config_json, to_config_json
from runtime.store.card import write_card
from runtime.store.carried import TRUST, files_to_carry, run_carried
from runtime.store.earlier.files import restore_prompt_start
from runtime.store.tensors import read_tensors, save_tensors

WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    tokenizer: Tokenizer
    stored: dict[str, Any] = field(compare=False, repr=False)  # its config.json
    code: ModuleType | None = None  # with --trust-code, the model.py that it carries

    @classmethod
    def open(cls, name: str | Path, trust_code: bool = False) -> "Checkpoint":
        """`name` is a run (meaning its best/), a checkpoint folder or a Hub name."""
        folder = locate(str(name), trust_code)
        code = run_carried(folder) if trust_code else None
        config, stored = read_config_json(folder, code) if code else read_config_json(folder)
        with parsing(folder / "config.json"):
            eos, bos = stored.get("eos_token_id"), stored.get("bos_token_id")
            # It may be one id or a list. transformers takes 2 for a Llama that names none.
            eos, *ends = eos if eos and isinstance(eos, list) else [2 if eos is None else eos]
            start = stored.get("nanoglu_prompts", {})
            if {eos, bos, start.get("opening")} - {None, *range(config.vocab_size)}:
                raise ValueError("it names a token that does not exist")
        tokenizer = _read_tokenizer(folder, eos if bos is None else bos, eos)
        if tokenizer.size > config.vocab_size:
            raise UserError(f"the tokenizer in {folder} has more tokens than its model")
        tokenizer.other_ends = ends
        tokenizer.uses_bos, tokenizer.opening = bool(start.get("begins")), start.get("opening")
        restore_prompt_start(tokenizer, stored, folder)
        return cls(folder, config, tokenizer, stored, code)

    def load(
        self,
        device: str = "cpu",
        model_class: type[Llama] = Llama,
        *,
        allow_edits: bool = False,
        seed: int = 0,
        **changes: Any,
    ) -> Llama:
        """The model in fp32, with `changes` made to its config, if the code computes it.

        With `allow_edits` it need not, and weights that the checkpoint lacks start from `seed`.
        """
        size, shape = sum(path.stat().st_size for path in self.weight_files()), self.config
        if shape.dim * (shape.vocab_size + shape.layers * (shape.dim + shape.width)) > 20 * size:
            raise UserError(f"{self.folder}: its weights are truncated, or its config.json damaged")
        check_fit(2 * size, device, "the model is too large for this machine")
        name = self.stored.get("architectures", ["Llama"])[0]
        if self.code:
            model_class = getattr(self.code, name, self.code.Llama)
        with checks.seeded(seed):
            model = model_class(replace(self.config, **changes), seed if allow_edits else None)
        problems, metadata = self._fill(model)
        edited = self.stored["model_type"] == EDITED
        if edited and not problems:
            same = checks.close(_some_logits(model), torch.tensor(metadata.get("logits", [])))
        else:
            edited = edited or not checks.is_llama(model)
            same = not edited
        if not same and not problems:
            problems = ["the code gives other logits"]
        # Between two Llamas, a difference means damage, or an architecture that we lack.
        if problems and not (allow_edits and edited):
            advice = "Open it with the model.py that trained it"
            if edited and not self.code:
                advice = TRUST
            if self.stored["model_type"] == EDITED and name != "Llama":
                advice += f". Your own class goes as in nanoglu.load(..., model={name})"
            if edited:
                advice += ". To run it under today's code, give --allow-edits or --init-from"
            raise UserError(
                f"{self.folder} is not the model that model.py and its config.json describe: "
                f"{problems[0]}. {advice}"
            )
        for problem in problems:
            if problem.startswith("it lacks"):
                problem += ", which start afresh"
            note(f"{self.folder} is opened under other code than trained it: {problem}")
        return model.to(device).eval()

    def _fill(self, model: Llama) -> tuple[list[str], dict[str, Any]]:
        """Copy the weights in. It returns what did not match, and the checkpoint's metadata."""
        missing, unused = dict(model.named_weights()), {}
        for path in self.weight_files():
            tensors, metadata = read_tensors(path)
            self.check_companions(metadata)
            for name, tensor in tensors.items():
                if name in missing and missing[name].shape == tensor.shape:
                    missing.pop(name).copy_(tensor)
                elif not name.endswith("rotary_emb.inv_freq"):  # The config already gives that.
                    unused[name] = tensor
        if "lm_head.weight" in unused and unused["lm_head.weight"].float().equal(model.head.weight):
            del unused["lm_head.weight"]  # It is a copy of the tied embedding.
        found = {"the model has no place for": sorted(unused), "it lacks": sorted(missing)}
        return [f"{what} {few(names, 3)}" for what, names in found.items() if names], metadata

    def check_companions(self, metadata: dict[str, Any]) -> None:
        """The files beside the weights must be those that the weights were saved with."""
        found = _companions(self.config, self.folder)
        for name, saved in metadata.get("companions", {}).items():
            if found.get(name, saved) != saved:
                raise UserError(f"{self.folder / name} is damaged or edited: it was {saved}")

    def weight_files(self) -> list[Path]:
        index = self.folder / f"{WEIGHTS}.index.json"
        if (self.folder / WEIGHTS).exists() or not index.exists():
            return [self.folder / WEIGHTS]
        with parsing(index):
            first, *others = sorted(set(read_json(index)["weight_map"].values()))
            return [self.folder / name for name in (first, *others)]

    def check_shape(self, settings: Settings) -> None:
        settings.check()
        for name in SHAPE:
            ours, asked = getattr(self.config, name), getattr(settings.model_config(), name)
            if ours != asked:
                raise UserError(f"{self.folder} has {flag(name)} {ours}, not {asked}")

    def load_to_train(self, settings: Settings, model_class: type[Llama], resuming: bool) -> Llama:
        """Fine-tuning is how a model gets used to an edit. A resume must be the same model."""
        changes = {name: getattr(settings, name) for name in ("dropout", *ADDED)}
        changes["context"] = max(settings.context, self.config.context)  # It keeps a longer one.
        changes |= {"allow_edits": not resuming, "seed": settings.seed}
        return self.load("cpu", model_class, **changes).train()


def named_tokenizer(settings: Settings) -> Tokenizer | None:
    """The one of --init-from or --tokenizer, unless the run trains its own."""
    if settings.init_from:
        return Checkpoint.open(settings.init_from).tokenizer
    if settings.tokenizer in ("bpe", "chars"):
        return None
    return borrow_named(settings.tokenizer) or Checkpoint.open(settings.tokenizer).tokenizer


def locate(name: str, trust_code: bool = False) -> Path:
    path = Path(name).expanduser()
    for folder in path, path / BEST, path / LAST:
        if (folder / "config.json").is_file() or (folder != path and folder.is_dir()):
            return folder
    if path.exists():
        raise UserError(f"{name} holds no checkpoint: no config.json, best/ or last/")
    if not is_hub_name(name):
        raise UserError(f"{name}: no such run or checkpoint folder")
    if not trust_code:  # It may refuse before any weights are fetched.
        read_config_json(download(name, "config.json"))
    weights = "model*.safetensors", f"{WEIGHTS}.index.json"
    return download(name, "config.json", "model.py", SKETCH, *weights, *FILES)


def _read_tokenizer(folder: Path, bos: int, eos: int) -> Tokenizer:
    files = {name: (folder / name).read_bytes() for name in FILES if (folder / name).exists()}
    for name in files.keys() - FILES[:2]:
        if name.endswith(".json"):
            read_json(folder / name)
    if "tokenizer.model" in files and b"trained_by_nanoglu" in files.get(CONFIG, b""):
        with parsing(folder / "tokenizer.model"):
            return OwnTokenizer(files["tokenizer.model"] or b"empty", files)
    if "tokenizer.json" in files:
        files["tokenizer.json"] = without_start(files["tokenizer.json"])
    return read_tokenizer(folder, files, bos, eos)


def _some_logits(model: Llama) -> Tensor:
    """A few of the model's logits, from all along a fixed text."""
    with checks.probing(model):
        logits = model(checks.some_tokens(model))[0].flip(0).cpu()
    return logits[:: math.ceil(len(logits) / 32), :: math.ceil(logits.shape[1] / 32)]


def _companions(config: ModelConfig, folder: Path) -> dict[str, str]:
    """What the weights rely on in the files beside them. They store it, to detect damage there."""
    crcs = {n: zlib.crc32((folder / n).read_bytes()) for n in FILES[:2] if (folder / n).exists()}
    values = config.heads, config.rope_theta, config.norm_eps
    shape = "for {} heads, rope_theta {:g} and rms_norm_eps {:g}".format(*values)
    return {"config.json": shape} | {name: f"of checksum {crc:08x}" for name, crc in crcs.items()}


def save(
    folder: Path,
    model: Llama,
    tokenizer: Tokenizer,
    metadata: dict[str, Any],
    state: tuple[dict[str, Tensor], dict[str, Any]] | None = None,
    sketch: Sketch | None = None,
    parent_type: str | None = None,
) -> None:
    """Whenever the process dies, the folder holds a whole checkpoint.

    A new folder is built aside and renamed. In an existing one, a single rename of the weights
    decides which step, and so which of the optimizer's `state` files, counts.
    """
    target = folder if folder.exists() else folder.with_name(f".{folder.name}.partial")
    if target != folder:
        target.mkdir(exist_ok=True)
        config, files = to_config_json(model, tokenizer, parent_type), dict(tokenizer.files)
        names = tokenizer.stored(CONFIG)  # transformers needs a pad token for a batch.
        names["pad_token"] = names.get("pad_token") or names.get("eos_token")
        files[CONFIG] = json.dumps(names, indent=2).encode()
        if tokenizer.before_prompts is not None and not tokenizer.encode(""):
            files["tokenizer.json"] = with_start(tokenizer, tokenizer.before_prompts)
        if sketch:
            files[SKETCH] = sketch.to_bytes()
        if config["model_type"] == EDITED:
            files |= files_to_carry(model)
        files["config.json"] = (json.dumps(config, indent=2) + "\n").encode()
        for name, content in files.items():
            write_whole(target / name, content)
    metadata = metadata | {"companions": _companions(model.config, target)}
    if (stored := read_json(target / "config.json"))["model_type"] == EDITED:
        metadata["logits"] = _some_logits(model).tolist()
    if state:
        (target / "resume").mkdir(exist_ok=True)
        save_tensors(kept := target / f"resume/{metadata['step']}.safetensors", *state)
    save_tensors(target / WEIGHTS, dict(model.named_weights()), metadata)
    if state:
        for stale in set(target.glob("resume/*.safetensors")) - {kept}:
            with suppress(PermissionError):  # The next save takes it.
                stale.unlink()
    write_card(target, model, stored, metadata)
    if target != folder:
        rename(target, folder)
