"""Checkpoints, which are transformers folders: finding, reading and writing them."""

import hashlib
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch

from configs.settings import MAXIMUM
from data.chat.template import ends_of
from data.files import json_object, rename_patiently, write_whole
from data.layout import BEST, CODE, LAST
from data.messages import UserError, count, note
from data.readers.finding import is_hub_name
from data.tokenizer import FILES, Tokenizer, load_tokenizer
from legacy import old_names
from model import FFNS, Llama, ModelConfig
from runtime import probes, prompts
from runtime.fast.edits import is_unedited
from runtime.hardware import check_fit
from runtime.store import code
from runtime.store.architecture import ACTIVATIONS, computes_llama
from runtime.store.tensors import read_both, save_tensors

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"
EDITED = "nanoglu"  # the model_type of a model that only its own model.py computes
# ModelConfig's fields under their names in config.json
NAMES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "context": "max_position_embeddings",
    "ffn_dim": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
}


def to_transformers(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    family = "Llama" if config.gated else "Arcee"  # Arcee is Llama without the gate
    own = {f.name: getattr(config, f.name) for f in fields(config) if f.name not in NAMES}
    del own["dropout"]
    ends = ends_of(tokenizer)
    if config.ffn_dim not in (None, config.width):
        own["ffn_dim"] = config.ffn_dim
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "hidden_act": _hidden_act(config.ffn),
        **{theirs: getattr(config, ours) for ours, theirs in NAMES.items()},
        "intermediate_size": config.width,
        "bos_token_id": tokenizer.bos,
        "eos_token_id": ends if ends[1:] else tokenizer.eos,
        "dtype": "float32",
        "nanoglu_format_version": FORMAT_VERSION,
        "nanoglu_config": own,
        "nanoglu_prompts": {"begins": tokenizer.uses_bos, "opening": tokenizer.opening},
    }


def _hidden_act(ffn: str) -> str:
    return getattr(FFNS[ffn], "hidden_act", "")


def _describe(model: Llama, tokenizer: Tokenizer) -> dict[str, Any]:
    """config.json, which names a published architecture only if the model computes it."""
    stored = to_transformers(model.config, tokenizer)
    activation = ACTIVATIONS.get(stored["hidden_act"])
    if activation and computes_llama(model, activation):
        return stored
    # This hidden_act also stops LlamaForCausalLM, which takes any model_type with a warning.
    return stored | {
        "architectures": [type(model).__name__],
        "model_type": EDITED,
        "hidden_act": "see the run's model.py",
    }


def _probe_logits(model: Llama) -> torch.Tensor:
    """A few of the model's logits, from all along a fixed text."""
    tokens = probes.tokens(model, probes.MAX_POSITIONS)
    with probes.probing(model):
        logits = model(tokens)[0].flip(0).cpu()
    return logits[:: -(-len(logits) // 32), :: -(-logits.shape[1] // 32)]


def _side_files(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    """What the weights rely on in the files beside them, stored to detect damage to those."""
    files = {n: f"{zlib.crc32(tokenizer.files[n]):08x}" for n in FILES[:2] if n in tokenizer.files}
    values = config.heads, config.rope_theta, config.norm_eps
    shape = "for {} heads, rope_theta {:g} and rms_norm_eps {:g}".format(*values)
    return {"config.json": shape} | {name: f"of checksum {crc}" for name, crc in files.items()}


def from_transformers(stored: dict[str, Any]) -> ModelConfig:
    """Refuses, by name, whatever `model.py` would not compute exactly."""
    if (version := stored.get("nanoglu_format_version", 0)) > FORMAT_VERSION:
        raise UserError(f"its format version {version} is newer than this nanoglu's; upgrade")
    if (family := stored.get("model_type")) not in ("llama", "arcee", EDITED):
        raise UserError(f"model_type {family} is not supported, only llama and arcee")
    gated, rope = family == "llama", stored.get("rope_parameters") or {}
    given = {
        "hidden_act": "silu" if gated else "relu2",
        "num_key_value_heads": stored["num_attention_heads"],
        "max_position_embeddings": 2048 if gated else 4096,
        "tie_word_embeddings": False,
        "rope_theta": 10_000.0,
        "rms_norm_eps": 1e-6 if gated else 1e-5,
    } | {name: value for name, value in (stored | rope).items() if value is not None}
    act = "silu" if given["hidden_act"] == "swish" else given["hidden_act"]
    values = {ours: given[theirs] for ours, theirs in NAMES.items()}
    # A field that model.py no longer has is ignored. `load` refuses if the logits depended on it.
    known = {f.name for f in fields(ModelConfig)}
    for name, value in stored.get("nanoglu_config", {}).items():
        if name in known:
            values[name] = tuple(value) if isinstance(value, list) else value
    if family != EDITED:
        rows = [n for n in FFNS if _hidden_act(n) == act and FFNS[n].gated == gated]
        if not rows:
            raise UserError(f"hidden_act {act} is not supported: model.py has no such row in FFNS")
        values["ffn"] = values["ffn"] if values.get("ffn") in rows else rows[0]
    elif values["ffn"] not in FFNS:
        raise UserError(f"model.py has no FFN called {values['ffn']}; its run has a copy that does")
    for ours, theirs in NAMES.items():
        value, kind = (
            values[ours],
            {"rope_theta": int | float, "norm_eps": int | float}.get(ours, int),
        )
        least, most = (0 if ours in ("tie_embeddings", "norm_eps") else 1), MAXIMUM.get(ours, 1e30)
        if not (isinstance(value, kind) and least <= value <= most):
            raise ValueError(f"{theirs} cannot be {value!r}")
    config = ModelConfig(**values)
    if config.heads % config.kv_heads or config.head_dim % 2:
        raise ValueError("its heads do not divide")
    supported = {
        "rope_scaling": None,
        "rope_type": "default",
        "partial_rotary_factor": 1,
        "attention_bias": False,
        "mlp_bias": False,
        "head_dim": config.head_dim,
        "quantization_config": None,
    }
    for name, value in supported.items():
        if given.get(name, value) != value:
            raise UserError(f"{name} = {json.dumps(given[name])} is not supported")
    return config


def _listed(weights: Iterable[str]) -> str:
    """Names of weights. One that stands in several layers is given for the first of them."""
    layers = defaultdict(list)
    for name in weights:
        layers[re.sub(r"\.layers\.\d+\.", "", name)].append(name)
    return ", ".join(
        first + (f" (and in {count(len(others), 'more layer')})" if others else "")
        for first, *others in layers.values()
    )


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    tokenizer: Tokenizer
    stored: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)  # config.json

    @classmethod
    def open(cls, name: str | Path) -> "Checkpoint":
        """`name` is a run (meaning its best/), a checkpoint folder or a Hub name."""
        folder = locate(str(name))
        config, stored = read_config(folder)
        eos, bos = (stored.get(f"{end}_token_id") for end in ("eos", "bos"))
        # It may be one id or a list. transformers takes 2 for a Llama that names none.
        eos, *ends = eos if eos and isinstance(eos, list) else [2 if eos is None else eos]
        start = stored.get("nanoglu_prompts")
        opening = start.get("opening") if isinstance(start, dict) else start
        if any(i is not None and i not in range(config.vocab_size) for i in (eos, bos, opening)):
            raise UserError(f"{folder / 'config.json'} is damaged: it names a token that is none")
        tokenizer = load_tokenizer(folder, eos if bos is None else bos, eos)
        if tokenizer.size > config.vocab_size:
            raise UserError(f"the tokenizer in {folder} has more tokens than its model")
        tokenizer.other_ends = ends
        prompts.restore_start(tokenizer, stored, folder.resolve().parent)
        return cls(folder, config, tokenizer, stored)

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
        needed = 2 * sum(path.stat().st_size for path in self.weight_files())
        shape = self.config  # before a damaged config.json has its model allocated
        if shape.dim * (shape.vocab_size + shape.layers * (shape.dim + shape.width)) > 10 * needed:
            raise UserError(f"{self.folder}: its weights are truncated, or its config.json damaged")
        check_fit(needed, device, "the model is too large for this machine")
        with probes.seeded(seed):
            model = model_class(replace(self.config, **changes), seed if allow_edits else None)
        problems, metadata = self._fill(model)
        if not problems and not self._same_logits(model, metadata):
            problems = ["the code gives other logits"]
        # If neither side is edited, a difference means damage or an architecture that we lack.
        edited = self.stored.get("model_type") == EDITED or not is_unedited(model)
        if problems and not (allow_edits and edited):
            name = self.stored.get("architectures", [""])[0]
            subclass = self.stored.get("model_type") == EDITED and name != "Llama"
            raise UserError(
                f"{self.folder} is not the model that model.py and its config.json describe: "
                f"{problems[0]}. Open it with the model.py that trained it, which its run keeps"
                + (f", as in nanoglu.load(..., model={name})" if subclass else "")
                + (
                    ". Or give sample.py or eval.py --allow-edits, or train.py --init-from"
                    if edited
                    else ""
                )
            )
        for problem in problems:
            afresh = ", which start afresh" if problem.startswith("it lacks") else ""
            note(f"{self.folder} is opened under other code than trained it: {problem}{afresh}")
        return model.to(device).eval()

    def _fill(self, model: Llama) -> tuple[list[str], dict[str, Any]]:
        """Copy the weights in. It returns what did not match, and the checkpoint's metadata."""
        missing, unused, tied_copy = dict(model.named_weights()), [], None
        for path in self.weight_files():
            tensors, metadata = read_both(path)
            now = _side_files(self.config, self.tokenizer)
            for name, saved in metadata.get("companions", {}).items():
                if now.get(name, saved) != saved:
                    raise UserError(f"{self.folder / name} is damaged or edited: it was {saved}")
            for name, tensor in tensors.items():
                if name in missing and missing[name].shape == tensor.shape:
                    missing.pop(name).copy_(tensor)
                elif name == "lm_head.weight" and self.config.tie_embeddings:
                    tied_copy = tensor
                elif not name.endswith("rotary_emb.inv_freq"):  # The config already gives that.
                    unused.append(name)
        problems = [f"the model has no place for {_listed(unused)}"] if unused else []
        if tied_copy is not None and not torch.equal(tied_copy.float(), model.embed_tokens.weight):
            problems.append("it has its own lm_head, yet sets tie_word_embeddings")
        if missing:
            problems.append(f"it lacks {_listed(missing)}")
        return problems, metadata

    def _same_logits(self, model: Llama, metadata: dict[str, Any]) -> bool:
        if self.stored.get("model_type") == EDITED:
            return probes.close(_probe_logits(model), torch.tensor(metadata.get("logits", [])))
        row = FFNS[self.config.ffn]
        return computes_llama(model, ACTIVATIONS.get(row.hidden_act, row.activation))

    def weight_files(self) -> list[Path]:
        index = self.folder / f"{WEIGHTS}.index.json"
        if (self.folder / WEIGHTS).exists() or not index.exists():
            return [self.folder / WEIGHTS]
        if not (shards := read_json(index).get("weight_map")) or not isinstance(shards, dict):
            raise UserError(f"{index} is damaged: it has no weight_map")
        return [self.folder / name for name in sorted(set(map(str, shards.values())))]


def weights_digest(source: str | None) -> str | None:
    """Of the model that --init-from names, which may have trained further under the same name."""
    if not source:
        return None
    digest = hashlib.sha256()
    for path in Checkpoint.open(source).weight_files():
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:12]


def locate(name: str) -> Path:
    path = Path(name).expanduser()
    for folder in path, path / BEST, path / LAST:
        if (folder / "config.json").is_file() or (folder != path and folder.is_dir()):
            return folder
    if path.exists():
        raise UserError(f"{name} holds no checkpoint: no config.json, best/ or last/")
    if not is_hub_name(name):
        raise UserError(f"{name}: no such run or checkpoint folder")
    import huggingface_hub as hub

    def download(*patterns: str) -> Path:
        try:
            return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
        except Exception as error:  # the Hub's client and its HTTP library raise many kinds
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"{name} is no folder here, and the Hub fails: {reason}") from error

    read_config(download("config.json"))  # refuse a model before fetching its weights
    return download("config.json", "model*.safetensors", f"{WEIGHTS}.index.json", *FILES)


def read_json(path: Path) -> dict[str, Any]:
    return json_object(path.read_bytes(), path)


def read_config(folder: Path) -> tuple[ModelConfig, dict[str, Any]]:
    path = folder / "config.json"
    stored = read_json(path)
    try:
        return from_transformers(stored), stored
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except KeyError as error:
        raise UserError(f"{path} lacks {error}") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UserError(f"{path} is damaged: {error}") from error


def _with_pad_token(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The tokenizer's files. transformers needs a pad token for a batch of texts."""
    stored = json.loads(tokenizer.files.get("tokenizer_config.json", "{}"))
    if stored.get("pad_token") or not stored.get("eos_token"):
        return tokenizer.files
    padded = json.dumps(stored | {"pad_token": stored["eos_token"]}, indent=2)
    return tokenizer.files | {"tokenizer_config.json": padded.encode()}


def snapshot(
    folder: Path,
    model: Llama,
    tokenizer: Tokenizer,
    metadata: dict[str, Any],
    training_state: dict[str, torch.Tensor] | None = None,
    copy: Callable[[str, torch.Tensor], torch.Tensor] = lambda name, tensor: tensor,
) -> Callable[[], None]:
    """Take what a checkpoint needs of the model, and return the function that writes it.

    Whenever the process dies, the folder holds a whole checkpoint. A new folder is built aside and
    renamed. In an existing one the config and tokenizer stay, and one rename of the weights decides
    which step, and so which training state, counts.
    """
    new = not folder.exists()
    config = _describe(model, tokenizer) if new else read_json(folder / "config.json")
    metadata = metadata | {"companions": _side_files(model.config, tokenizer)}
    if config.get("model_type") == EDITED:
        metadata["logits"] = _probe_logits(model).tolist()
    source = code.source_of(type(model))
    weights = {name: copy(name, tensor) for name, tensor in model.named_weights()}
    moments = {name: copy(name, tensor) for name, tensor in (training_state or {}).items()}

    def write() -> None:
        target = folder.with_name(f".{folder.name}.partial") if new else folder
        if new:
            target.mkdir(exist_ok=True)
            write_whole(target / "config.json", json.dumps(config, indent=2) + "\n")
            for name, content in _with_pad_token(tokenizer).items():
                write_whole(target / name, content)
            if config["model_type"] == EDITED:  # It is for people to read. Nothing ever runs it.
                write_whole(target / CODE, source)
        if training_state is not None:
            state = state_file(target, metadata["step"])
            state.parent.mkdir(exist_ok=True)
            save_tensors(state, moments, {})
        save_tensors(target / WEIGHTS, weights, metadata)
        if training_state is not None:
            for stale in set(state.parent.glob("*.safetensors*")) - {state}:
                with suppress(PermissionError):  # the next save takes it
                    stale.unlink()
        if new:
            rename_patiently(target, folder)

    return write


def state_file(folder: Path, step: int) -> Path:
    return folder / "resume" / f"{step}.safetensors"


__getattr__ = old_names(__name__)
