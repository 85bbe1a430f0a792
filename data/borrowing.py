"""--tokenizer FILE, FOLDER or HUB NAME: another model's tokenizer, whatever its architecture."""

import json
import re
from pathlib import Path
from typing import Any

import sentencepiece

from common.files import RECORD, is_hub_name, parsing, read_json
from common.messages import UserError, note_once
from data.hub import download
from data.published import PublishedTokenizer
from data.text import MARKER
from data.tokenizer import CONFIG, GENERATION, SPACE, TEMPLATE, Tokenizer

SETTINGS = "config.json", GENERATION, "special_tokens_map.json", CONFIG  # Later ones count more.
MODELS = "tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"
FILES = *MODELS, *SETTINGS, TEMPLATE
ENDS = MARKER, "</s>", "<|end_of_text|>", "<eos>", "[EOS]", "[SEP]"
PROBE = " The café had 12  tables.\n\tNaïve? Yes, said Zoë"


def borrow_named(name: str) -> Tokenizer | None:
    """None is for a run or a checkpoint of ours, whose tokenizer is taken as it is."""
    path, config = Path(name).expanduser(), Path(name, "config.json").expanduser()
    if (path / RECORD).exists() or (config.is_file() and b"nanoglu" in config.read_bytes()):
        return None
    if not path.exists() and not is_hub_name(name):
        raise UserError(f"--tokenizer takes bpe, chars, a file, a folder or a Hub name, not {name}")
    return borrow(path if path.exists() else download(name, *FILES))


def borrow(path: Path) -> Tokenizer:
    """It is stored as a plain tokenizer.json, which adds no tokens to a text and names no code."""
    import tokenizers

    if path.is_dir():
        found = [path / name for name in MODELS if (path / name).is_file()]
        if not found:
            raise UserError(f"{path} has no tokenizer.json and no sentencepiece tokenizer.model")
        path = found[0]
    beside = {}  # Only a file with a usual name belongs with those beside it.
    if path.name in MODELS:
        beside = {name: path.with_name(name) for name in FILES if path.with_name(name).exists()}
    stored: dict[str, Any] = {}
    for file in SETTINGS:
        if file in beside:
            values = read_json(beside[file])
            stored |= {name: value for name, value in values.items() if value is not None}
    try:
        if path.suffix.lower() == ".json":
            inner = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        else:
            inner, ids = _from_sentencepiece(path)
            stored = ids | stored
    except Exception as error:  # tokenizers raises no narrower kind.
        raise UserError(f"{path} is no tokenizer that can be used: {error}") from error

    inner.no_padding()
    inner.no_truncation()
    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    with parsing(path):
        for name, value in stored.items():
            token = value.get("content") if isinstance(value, dict) else value
            if (
                name.endswith("_token")
                and isinstance(token, str)
                and inner.token_to_id(token) is not None
            ):
                config[name] = token
        for name in "bos_token", "eos_token":
            if isinstance(number := stored.get(f"{name}_id"), int) and number >= 0:
                config.setdefault(name, inner.id_to_token(number))
    known = (end for end in ENDS if inner.token_to_id(end) is not None)
    config["eos_token"] = config.get("eos_token") or next(known, MARKER)  # If need be, a new token.
    config["bos_token"] = config.get("bos_token") or config["eos_token"]
    inner.add_special_tokens([config["bos_token"], config["eos_token"]])
    if "chat_template" in stored:
        config["chat_template"] = stored["chat_template"]
    whole = json.loads(inner.to_str()) | {"post_processor": None}
    files = {"tokenizer.json": json.dumps(whole).encode(), CONFIG: json.dumps(config).encode()}
    if TEMPLATE in beside:
        files[TEMPLATE] = beside[TEMPLATE].read_bytes()
    bos, eos = (
        inner.encode(config[f"{n}os_token"], add_special_tokens=False).ids[-1] for n in "be"
    )
    tokenizer = PublishedTokenizer(files, bos, eos)
    if tokenizer.decode(tokenizer.encode("Two\nlines.")).strip() != "Two\nlines.":
        note_once("warning: this tokenizer drops line ends or capitals, which flatters bits a byte")
    return tokenizer


def _from_sentencepiece(path: Path) -> tuple[Any, dict[str, int]]:
    """The same tokens in the tokenizers library, and the ids that begin and end a text."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    original = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes() or b"empty")
    proto = ModelProto.FromString(path.read_bytes())
    pieces, spec, kinds = proto.pieces, proto.normalizer_spec, ModelProto.SentencePiece
    unknown, fallback = original.unk_id(), proto.trainer_spec.byte_fallback
    if proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        vocab = {p.piece: number for number, p in enumerate(pieces)}
        best_first = (
            p.piece for p in sorted(pieces, key=lambda p: -p.score) if p.type == kinds.NORMAL
        )
        cuts = ((piece[:n], piece[n:]) for piece in best_first for n in range(1, len(piece)))
        merges = [(left, right) for left, right in cuts if left in vocab and right in vocab]
        how = {"unk_token": pieces[unknown].piece, "fuse_unk": True, "byte_fallback": fallback}
        inner = Tokenizer(models.BPE(vocab, merges, **how))
    else:
        inner = Tokenizer(models.Unigram([(p.piece, p.score) for p in pieces], unknown, fallback))
    steps: list[Any] = []
    undo = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +(?= |\z)"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
        undo.append(decoders.Strip(" ", 1))
    inner.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    inner.decoder = decoders.Sequence(undo)
    inner.add_special_tokens([p.piece for p in pieces if p.type in (kinds.CONTROL, kinds.UNKNOWN)])
    # User-defined symbols are never merged or split. Matched here, they would get a space before.
    symbols = [p.piece for p in pieces if p.type == kinds.USER_DEFINED]
    if symbols:
        longest_first = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
        inner.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
        inner.model.ignore_merges = True
    probe = PROBE + "".join(f" a{symbol}b" for symbol in symbols[:9])
    if inner.encode(probe).ids != original.encode(probe):
        raise ValueError("the tokenizers library would give other ids; give its tokenizer.json")
    return inner, {"bos_token_id": original.bos_id(), "eos_token_id": original.eos_id()}
