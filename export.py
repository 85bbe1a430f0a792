"""Write a model as GGUF, for llama.cpp."""

from runtime import startup  # noqa: F401  # isort: skip  # It has to come before torch.

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro
from torch import Tensor

from common.files import replacing
from common.messages import UserError, command, note, printable
from configs.flags import parse
from configs.settings import later_fields
from data.tokenizer import RESERVED, SPACE, Tokenizer
from model import FFNS, ModelConfig
from runtime.checks import rope_slowdowns
from runtime.store.architectures import EDITED
from runtime.store.checkpoint import Checkpoint

if TYPE_CHECKING:
    from gguf import GGUFWriter

# An architecture in llama.cpp fixes its FFN, and loads the weights of any other without complaint.
ARCHITECTURES = {"swiglu": "llama", "geglu": "gemma", "relu2": "arcee"}
_COMPUTED = {"llama": (True, "silu"), "gemma": (True, "gelu"), "arcee": (False, "relu2")}
CHAT_CONTEXT = 256  # tokens, below which llama.cpp soon runs out of room for a chat
TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0"}


@dataclass(frozen=True)
class Flags:
    """Write a swiglu, geglu or relu2 model and its tokenizer as one GGUF file for llama.cpp."""

    model: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="MODEL")]
    """A run, a checkpoint folder or a Hub name."""
    out: Path
    """The file to write."""
    type: Annotated[str, tyro.conf.arg(metavar="{f32,f16,q8_0}", aliases=["--dtype"])] = "f32"
    """How the matrices are stored."""
    trust_code: tyro.conf.FlagCreatePairsOff[bool] = False
    """Open it with the model.py that it carries. That runs its code on this machine."""


def architecture_of(checkpoint: Checkpoint) -> str:
    config = checkpoint.config
    rows = checkpoint.code.FFNS if checkpoint.code else FFNS
    computed = rows[config.ffn][1:]
    if config.ffn not in ARCHITECTURES or computed != _COMPUTED[ARCHITECTURES[config.ffn]]:
        raise UserError(
            f"llama.cpp has no architecture that computes this {config.ffn}; only "
            f"the stock {', '.join(ARCHITECTURES)} can be exported"
        )
    if config.ffn == "geglu" and not config.tie_embeddings:
        raise UserError("llama.cpp computes geglu only with tied embeddings")
    _, qk_norm, scaling = later_fields(config)
    if qk_norm and config.ffn != "swiglu":
        raise UserError("llama.cpp computes --qk-norm only with swiglu")
    if scaling and (qk_norm or config.ffn != "swiglu"):
        raise UserError("llama.cpp computes --rope-scaling only with swiglu, and without --qk-norm")
    return "qwen3" if qk_norm else ARCHITECTURES[config.ffn]


def add_shape(writer: "GGUFWriter", config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.dim)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)


def add_tokenizer(writer: "GGUFWriter", tokenizer: Tokenizer, vocab_size: int) -> None:
    from gguf import TokenType

    template = tokenizer.template
    # transformers saves our tokenizer again without its tokenizer.model, but keeps this mark.
    if b"trained_by_nanoglu" in tokenizer.files.get("tokenizer_config.json", b""):
        pieces = [tokenizer.piece(i).replace(" ", SPACE) for i in range(tokenizer.size)]
        # llama.cpp takes a special token's name in a prompt for that token, and we for text.
        for token, name in enumerate(["<|nanoglu:unk|>", "<|nanoglu:end|>"]):
            template, pieces[token] = template.replace(pieces[token], name), name
        kinds = [TokenType.UNKNOWN, TokenType.CONTROL] + [TokenType.BYTE] * 256
        kinds += [TokenType.NORMAL] * (len(pieces) - RESERVED)
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(i) for i in range(len(pieces))])  # earlier merges first
        writer.add_unk_token_id(0)
        writer.add_add_space_prefix(False)
    else:
        stored = json.loads(tokenizer.files["tokenizer.json"])
        if not is_smollm_tokenizer(stored):
            raise UserError(
                "only nanoglu's and SmolLM's tokenizers can be exported, and this "
                "run or model has neither; give its folder to llama.cpp's convert_hf_to_gguf.py"
            )
        added = {token["id"]: token for token in stored["added_tokens"]}
        names = {i: piece for piece, i in stored["model"]["vocab"].items()}
        names |= {i: token["content"] for i, token in added.items()}
        pieces = [names.get(i, f"[PAD{i}]") for i in range(vocab_size)]
        kinds = [TokenType.NORMAL if i in names else TokenType.UNUSED for i in range(vocab_size)]
        for i, token in added.items():
            kinds[i] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        merges = stored["model"]["merges"]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_token_list(pieces)
    writer.add_token_types(kinds)
    # llama.cpp puts BOS before a prompt, so that is what sample.py puts there.
    start = tokenizer.before_prompts
    writer.add_bos_token_id(tokenizer.bos if start is None else start)
    if template and start not in (None, tokenizer.bos):  # The template means the real one by it.
        template = re.sub(r"\bbos_token\b", lambda _: json.dumps(pieces[tokenizer.bos]), template)
    writer.add_eos_token_id(tokenizer.eos)
    others = tokenizer.ends[1:]
    for add, token in zip([writer.add_eot_token_id, writer.add_eom_token_id], others, strict=False):
        add(token)
    if others[2:]:
        note(f"GGUF has room for three end tokens, so it lacks those with the ids {others[2:]}")
    if template:
        writer.add_chat_template(template)
    begins = start is not None or tokenizer.encode("") == [tokenizer.bos]
    writer.add_add_bos_token(begins)
    if not begins:
        note("this model has no token to begin a text with, so llama.cpp needs a prompt for it")


def is_smollm_tokenizer(stored: dict) -> bool:
    """llama.cpp knows ways of splitting text by name. This one is single digits, then GPT-2's."""
    steps = (stored.get("pre_tokenizer") or {}).get("pretokenizers", [])
    return (
        [step["type"] for step in steps] == ["Digits", "ByteLevel"]
        and steps[0]["individual_digits"]
        and steps[1].get("use_regex", True)
        and not steps[1]["add_prefix_space"]
        and not stored.get("normalizer")
        and stored["model"]["type"] == "BPE"
    )


def adapt(name: str, weight: Tensor, config: ModelConfig, architecture: str) -> Tensor:
    """A weight as the architecture in llama.cpp needs it to compute our function."""
    if architecture == "gemma":
        # Gemma scales its input up by sqrt(dim). The final norm makes up for the tied output.
        power = {"model.embed_tokens.weight": -0.5, "model.norm.weight": 0.5}.get(name, 0)
        return weight * config.dim**power
    # In the others but Qwen3, RoPE turns neighbours and not halves.
    if name.endswith(("q_proj.weight", "k_proj.weight")) and architecture != "qwen3":
        return weight.view(-1, 2, config.head_dim // 2, config.dim).transpose(1, 2).flatten(0, 2)
    return weight


def _is_ours(path: Path) -> bool:
    """Our files begin with these three fields, and llama.cpp's own tools write others between."""
    with path.open("rb") as file:
        head = file.read(600)
    fields = re.findall(rb"general\.(\w+)", head)
    return head.startswith(b"GGUF") and fields[:3] == [b"architecture", b"name", b"file_type"]


@command
def main(argv: list[str]) -> None:
    flags = parse(Flags, argv)
    kind = flags.type.lower()
    if kind not in TYPES:
        raise UserError(f"--type {flags.type} is not one of {', '.join(TYPES)}")
    if flags.out.suffix.lower() != ".gguf" or flags.out.is_dir():
        raise UserError(f"--out must name a file that ends in .gguf, not {flags.out}")
    if flags.out.exists() and not _is_ours(flags.out):
        raise UserError(f"{flags.out} is not from nanoglu, and would be lost; choose another --out")
    import gguf

    checkpoint = Checkpoint.open(flags.model, flags.trust_code)
    if checkpoint.stored["model_type"] == EDITED:
        raise UserError(f"{flags.model} is from an edited model.py, which llama.cpp cannot compute")
    config, architecture = checkpoint.config, architecture_of(checkpoint)
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_name(flags.out.stem)
    writer.add_file_type(gguf.LlamaFileType[TYPES[kind]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_shape(writer, config)
    add_tokenizer(writer, checkpoint.tokenizer, config.vocab_size)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.layers)
    if later_fields(config)[2]:
        writer.add_tensor("rope_freqs.weight", rope_slowdowns(config).float().numpy())
    unfit = 0
    for name, weight in checkpoint.load().named_weights():
        stored = kind if weight.ndim == 2 else "f32"
        if stored == "q8_0" and weight.shape[1] % 32:
            stored, unfit = "f16", unfit + 1
        form = gguf.GGMLQuantizationType[stored.upper()]
        values = gguf.quantize(adapt(name, weight, config, architecture).numpy(), form)
        writer.add_tensor(str(names.get_name(name, [".weight"])), values, raw_dtype=form)
    if unfit:
        note(f"{unfit} matrices stay f16, since q8_0 needs rows that are a multiple of 32 long")

    flags.out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(flags.out) as partial:
        writer.write_header_to_file(partial)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    size = flags.out.stat().st_size / 1e6
    print(f"{printable(str(flags.out))}: {architecture}, {kind}, {size:,.1f} MB")
    if checkpoint.tokenizer.template:
        note("to chat with it, give llama.cpp --jinja, so that it uses the model's own template")
        if config.context < CHAT_CONTEXT:
            note(
                f"its context is only {config.context} tokens, and llama.cpp takes no more: a "
                "question and its answer must fit that together"
            )


if __name__ == "__main__":
    main()
