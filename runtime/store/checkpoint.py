"""Checkpoints, which are transformers folders: finding, reading and writing them."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from data._layout import BEST, LAST
from data.files import write_whole
from data.messages import UserError
from data.sources import is_hub_name
from data.tokenizer import FILES, Tokenizer, load_tokenizer
from model import FFNS, Llama, ModelConfig
from runtime.hardware import check_fit

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"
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
    variant = FFNS[config.ffn]
    family = "Llama" if variant.gated else "Arcee"  # Arcee is Llama without the gate
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "hidden_act": variant.hidden_act,
        **{theirs: getattr(config, ours) for ours, theirs in NAMES.items()},
        "intermediate_size": config.width,
        "bos_token_id": tokenizer.bos,
        "eos_token_id": tokenizer.eos,
        "dtype": "float32",
        "nanoglu_format_version": FORMAT_VERSION,
    }


def from_transformers(stored: dict[str, Any]) -> ModelConfig:
    """Refuses, by name, whatever `model.py` would not compute exactly."""
    if (version := stored.get("nanoglu_format_version", 0)) > FORMAT_VERSION:
        raise UserError(f"its format version {version} is newer than this nanoglu's; upgrade")
    if (family := stored.get("model_type")) not in ("llama", "arcee"):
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
    matching = [name for name, v in FFNS.items() if (v.gated, v.hidden_act) == (gated, act)]
    if not matching:
        raise UserError(f"hidden_act {act} is not supported")
    config = ModelConfig(ffn=matching[0], **{ours: given[theirs] for ours, theirs in NAMES.items()})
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


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    tokenizer: Tokenizer

    @classmethod
    def open(cls, name: str | Path) -> "Checkpoint":
        """`name` is a run (meaning its best/), a checkpoint folder or a Hub name."""
        folder = locate(str(name))
        config, stored = read_config(folder)
        eos, bos = (stored.get(f"{end}_token_id") for end in ("eos", "bos"))
        eos = eos[0] if isinstance(eos, list) else 2 if eos is None else eos  # Llama's default
        tokenizer = load_tokenizer(folder, eos if bos is None else bos, eos)
        if tokenizer.size > config.vocab_size:
            raise UserError(f"the tokenizer in {folder} has more tokens than its model")
        return cls(folder, config, tokenizer)

    def load(self, device: str = "cpu", **changes: Any) -> Llama:
        """The model in fp32, with `changes` made to its config."""
        check_fit(4 * self.config.parameters, device, "the model is too large for this machine")
        model = Llama(replace(self.config, **changes), seed=None)
        missing, tied_copy = dict(model.named_weights()), None
        for path in self.weight_files():
            for name, tensor in read_tensors(path).items():
                if name == "lm_head.weight" and self.config.tie_embeddings:
                    tied_copy = tensor
                elif name.endswith("rotary_emb.inv_freq"):
                    continue  # older checkpoints store what the config already says
                elif name not in missing or missing[name].shape != tensor.shape:
                    raise UserError(f"{path} holds {name}, which does not fit its config.json")
                else:
                    missing.pop(name).copy_(tensor)
        if missing:
            raise UserError(f"the weights in {self.folder} lack {next(iter(missing))}")
        if tied_copy is not None and not torch.equal(tied_copy.float(), model.embed_tokens.weight):
            raise UserError(f"{self.folder} has its own lm_head, yet sets tie_word_embeddings")
        return model.to(device).eval()

    def weight_files(self) -> list[Path]:
        index = self.folder / f"{WEIGHTS}.index.json"
        if (self.folder / WEIGHTS).exists() or not index.exists():
            return [self.folder / WEIGHTS]
        return [self.folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]


def locate(name: str) -> Path:
    path = Path(name).expanduser()
    for folder in path, path / BEST, path / LAST:
        if (folder / "config.json").is_file():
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
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def read_config(folder: Path) -> tuple[ModelConfig, dict[str, Any]]:
    path = folder / "config.json"
    stored = read_json(path)
    try:
        return from_transformers(stored), stored
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except KeyError as error:
        raise UserError(f"{path} lacks {error}") from error


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:  # from one read, since a running trainer may replace the file between two
        return safetensors.torch.load(path.read_bytes())
    except SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged: {error}") from error


def read_facts(path: Path) -> dict[str, Any]:
    """What `write_tensors` stored beside the tensors."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return json.loads(file.metadata()["nanoglu"])
    except (SafetensorError, KeyError, TypeError) as error:
        raise UserError(f"{path} is truncated or damaged: {error}") from error


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], facts: dict[str, Any]) -> None:
    on_cpu = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_whole(
        path, safetensors.torch.save(on_cpu, {"format": "pt", "nanoglu": json.dumps(facts)})
    )


def save(
    folder: Path,
    model: Llama,
    tokenizer: Tokenizer,
    facts: dict[str, Any],
    training_state: dict[str, torch.Tensor] | None = None,
) -> None:
    """Write a checkpoint so that, whenever the process dies, the folder holds a whole one.

    A new folder is built aside and renamed. In an existing one the config and tokenizer stay,
    and one rename of the weights decides which step, and so which training state, counts.
    """
    target = folder if folder.exists() else folder.with_name(f".{folder.name}.partial")
    if target != folder:
        target.mkdir(exist_ok=True)
        config = json.dumps(to_transformers(model.config, tokenizer), indent=2) + "\n"
        for name, content in (tokenizer.files | {"config.json": config.encode()}).items():
            write_whole(target / name, content)
    if training_state is not None:
        state = state_file(target, facts["step"])
        state.parent.mkdir(exist_ok=True)
        write_tensors(state, training_state, {})
    write_tensors(target / WEIGHTS, dict(model.named_weights()), facts)
    if training_state is not None:
        for stale in set(state.parent.iterdir()) - {state}:
            stale.unlink()
    if target != folder:
        target.rename(folder)


def state_file(folder: Path, step: int) -> Path:
    return folder / "resume" / f"{step}.safetensors"
