"""config.json: from transformers' names to a `ModelConfig`, and back."""

import json
import math
from dataclasses import asdict, fields
from pathlib import Path
from types import ModuleType
from typing import Any

import model as model_py
from common.files import parsing, read_json
from common.messages import UserError, listed
from configs.settings import Settings, convert_types, later_fields
from data.tokenizer import Tokenizer
from model import Llama, ModelConfig
from runtime import checks
from runtime.store.carried import TRUST
from runtime.store.earlier.files import without_own_qk_norm

FORMAT_VERSION = 1
EDITED = "nanoglu"  # the model_type of a model that only its own model.py computes
SHAPE = "ffn", "dim", "layers", "heads", "kv_heads", "ffn_dim", "tie_embeddings", "rope_theta"
NAMES = {  # ModelConfig's fields, as config.json calls them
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
# Each model_type that model.py computes, with what transformers takes where a config is silent.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "arcee": {"max_position_embeddings": 4096, "hidden_act": "relu2", "rms_norm_eps": 1e-5},
    "mistral": {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen3": {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "head_dim": 128},
}
USUAL: dict[str, Any] = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_theta": 1e4,
}
# The numbers of `rope_scaling`, in its order.
SCALING = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
NOT_COMPUTED = ["attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"]
NOT_COMPUTED += "quantization_config", "auto_map"


def read_config_json(
    folder: Path, code: ModuleType = model_py
) -> tuple[ModelConfig, dict[str, Any]]:
    """It refuses, by name, whatever `code` would not compute exactly."""
    stored = read_json(path := folder / "config.json")
    try:
        with parsing(path):
            return _from_transformers(stored, code), stored
    except UserError as error:
        raise error if error.__cause__ else UserError(f"{path}: {error}") from None


def _from_transformers(stored: dict[str, Any], code: ModuleType) -> ModelConfig:
    if (version := stored.get("nanoglu_format_version", 0)) > FORMAT_VERSION:
        raise UserError(f"its format version {version} is newer than this nanoglu's; upgrade")
    if (family := stored.get("model_type")) not in (*FAMILIES, EDITED):
        raise UserError(f"model_type {family} is not supported, only {listed(FAMILIES)}")
    given: dict[str, Any] = USUAL | FAMILIES.get(family, {}) | stored
    given = USUAL | {name: value for name, value in given.items() if value is not None}
    given.setdefault("num_key_value_heads", stored["num_attention_heads"])
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    given["rope_theta"] = rope.get("rope_theta", given["rope_theta"])

    # A field that the code no longer has is ignored. `load` refuses if the logits depended on it.
    known = [field.name for field in fields(code.ModelConfig)]
    own = {n: v for n, v in stored.get("nanoglu_config", {}).items() if n in known}
    values = {ours: given[theirs] for ours, theirs in NAMES.items()}
    values |= without_own_qk_norm(own, known)
    if family != EDITED:
        _refuse_what_is_not_computed(given, rope)
        values["ffn"] = _ffn(given, code, values.get("ffn"))
        for name, value in _later_fields(given, rope).items():
            if name in known:
                values[name] = value
            elif value:
                raise UserError(f"it needs {name}, which this model.py lacks")
    elif values["ffn"] not in code.FFNS:
        raise UserError(f"model.py has no FFN called {values['ffn']}. {TRUST}")
    if code is not model_py:  # Our settings know nothing of its fields.
        return code.ModelConfig(
            **{n: tuple(v) if type(v) is list else v for n, v in values.items()}
        )
    values = {"norm_eps": float(values.pop("norm_eps"))} | convert_types(values, "it is damaged")
    Settings(**values).check()
    return ModelConfig(**values)


def _ffn(given: dict[str, Any], code: ModuleType, named: str | None) -> str:
    act = "silu" if given["hidden_act"] == "swish" else given["hidden_act"]
    wanted = given["model_type"] != "arcee", act
    rows = [name for name, row in code.FFNS.items() if isinstance(row, tuple) and row[1:] == wanted]
    if not rows:
        raise UserError(f"hidden_act {act} is not supported: model.py has no such row in FFNS")
    return named if named and named in rows else rows[0]


def _later_fields(given: dict[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {"head_size": given.get("head_dim"), "rope_scaling": ()}
    if found["head_size"] == given["hidden_size"] // given["num_attention_heads"]:
        found["head_size"] = given.get("nanoglu_config", {}).get("head_size")  # if it was typed
    if _rope_type(rope) == "llama3":
        if lacking := [name for name in SCALING if name not in rope]:
            raise UserError(f"rope_type llama3 needs {listed(lacking)}")
        found["rope_scaling"] = tuple(rope[name] for name in SCALING)
    return found | {"qk_norm": given["model_type"] == "qwen3"}


def _rope_type(rope: dict[str, Any]) -> str:
    return rope.get("rope_type", rope.get("type", "default"))


def _refuse_what_is_not_computed(given: dict[str, Any], rope: dict[str, Any]) -> None:
    asked = {name: given[name] for name in NOT_COMPUTED if given.get(name)}
    window = given.get("sliding_window", math.inf)
    if window < given["max_position_embeddings"] and given["model_type"] != "qwen3":
        asked["sliding_window"] = window  # Qwen3's counts only with use_sliding_window.
    if set(given.get("layer_types", ())) - {"full_attention"}:
        asked["layer_types"] = sorted(set(given["layer_types"]))
    for place in given, rope:
        if place.get("partial_rotary_factor", 1) != 1:
            asked["partial_rotary_factor"] = place["partial_rotary_factor"]
    understood = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
    if _rope_type(rope) == "llama3":
        understood.update(SCALING)
    if _rope_type(rope) not in ("default", "llama3") or rope.keys() - understood:
        asked["rope_scaling" if given.get("rope_scaling") else "rope_parameters"] = rope
    if asked:
        found = (f"{name} = {json.dumps(value)}" for name, value in asked.items())
        raise UserError(f"{listed(found)} is not supported")


def to_config_json(model: Llama, tokenizer: Tokenizer, parent_type: str | None) -> dict[str, Any]:
    """It names a published architecture only if the model computes it."""
    config = model.config
    own = {n: value for n, value in asdict(config).items() if n not in (*NAMES, "dropout")}
    if config.ffn_dim not in (None, config.width):
        own["ffn_dim"] = config.ffn_dim
    return _architecture(model, parent_type) | {
        **{theirs: getattr(config, ours) for ours, theirs in NAMES.items()},
        "intermediate_size": config.width,
        "bos_token_id": tokenizer.bos,
        "eos_token_id": tokenizer.ends if tokenizer.ends[1:] else tokenizer.eos,
        "dtype": "float32",
        "nanoglu_format_version": FORMAT_VERSION,
        "nanoglu_config": own,
        "nanoglu_prompts": {"begins": tokenizer.uses_bos, "opening": tokenizer.opening},
    }


def _architecture(model: Llama, parent_type: str | None) -> dict[str, Any]:
    config = model.config
    if not checks.is_llama(model):
        classes = {"AutoConfig": "NanogluConfig", "AutoModelForCausalLM": "NanogluForCausalLM"}
        return {
            "architectures": [type(model).__name__],
            "model_type": EDITED,
            # This also stops LlamaForCausalLM, which takes any model_type with a warning.
            "hidden_act": "see its model.py",
            "auto_map": {auto: f"modeling_nanoglu.{name}" for auto, name in classes.items()},
            "nanoglu_model": {"class": type(model).__name__, "config": asdict(config)},
        }
    _, qk_norm, scaling = later_fields(config)
    found: dict[str, Any] = {"hidden_act": model_py.FFNS[config.ffn].hidden_act}
    found["head_dim"] = config.head_dim
    if scaling:
        numbers = dict(zip(SCALING, [*scaling[:3], int(scaling[3])], strict=True))
        found["rope_scaling"] = {"rope_type": "llama3", **numbers}
    family = "Llama"
    if not config.gated:  # Arcee is Llama without the gate.
        family = "Arcee"
    elif qk_norm:
        family = "Qwen3"
    elif parent_type == "mistral":
        family, found["sliding_window"] = "Mistral", None
    return {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower(), **found}
