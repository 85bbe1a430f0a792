"""A lossless sentencepiece tokenizer, and the tokenizers that published models bring."""

import codecs
import hashlib
import io
import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import sentencepiece

from data.files import json_object
from data.machine import cores
from data.messages import UserError

SPACE = "\u2581"  # how sentencepiece writes a space
RESERVED = 2 + 256  # <unk>, </s> and the bytes
_OUR_JSON = b'{"version": "1.0", "added_tokens": [{"id": 0, "content": "<unk>", "special": true'
FILES = (
    "tokenizer.model",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)


class Tokenizer(ABC):
    size: int
    bos: int  # comes before a document
    eos: int  # comes after one; the same token in our own vocabularies
    other_ends: Sequence[int] = ()  # other tokens that end a document or an answer
    # How prompts begin, which depends on what the model has trained on (see runtime/prompts.py).
    uses_bos: bool = False
    opening: int | None = None  # Without BOS, this token stands for an empty prompt.

    @property
    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """What a checkpoint stores, by file name."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """A prompt's ids, as transformers would give them."""

    @abstractmethod
    def encode_passages(self, texts: list[str]) -> list[Sequence[int]]:
        """The ids of stretches of a longer text, with nothing added, on every core."""

    @abstractmethod
    def decoder(self, prompt: Sequence[int] = ()) -> Callable[[int], str]:
        """A function from each id after `prompt` to the whole characters that it completes."""

    def spellings(self) -> list[str]:
        """Each token as the vocabulary writes it, or "" for a byte or a special token."""
        return []

    def special_tokens(self) -> list[str]:
        return []

    def encode_segments(self, texts: list[list[str]]) -> list[list[list[int]]]:
        """The ids of each segment of each text, in which special tokens are spelt out."""
        raise NotImplementedError

    def piece(self, token: int) -> str:
        raise NotImplementedError

    def with_files(self, changed: dict[str, str]) -> "Tokenizer":
        """The same tokens, with other files beside them."""
        files = self.files | {name: text.encode() for name, text in changed.items()}
        if isinstance(self, OwnTokenizer):
            return OwnTokenizer(self.model, files)
        return PublishedTokenizer(files, self.bos, self.eos)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of ids, without the tokens that mark documents."""
        return "".join(map(self.decoder(), map(int, ids)))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.files["tokenizer.json"]).hexdigest()


class OwnTokenizer(Tokenizer):
    """BPE with byte fallback and no normalisation, so that any text round-trips."""

    def __init__(self, model: bytes, stored: dict[str, bytes] | None = None):
        self.model, self.stored = model, stored or {}
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.size = self.processor.vocab_size()
        self.bos = self.eos = self.processor.eos_id()
        self.pieces: list[str] = self.processor.id_to_piece(list(range(self.size)))

    @classmethod
    def train(cls, sample: list[str], vocab_size: int, rare: float = 0.0005) -> "OwnTokenizer":
        """A small text gives fewer than `vocab_size` tokens, a large alphabet more.

        The rarest characters, up to a share `rare` of the text, are left to bytes.
        """
        counts = Counter("".join(sample))
        uncovered, left_to_bytes = 0, ["\0", "\t", "\u2585", SPACE]  # special to sentencepiece
        allowed = rare * counts.total()
        for character, number in reversed(counts.most_common()):
            uncovered += number
            if uncovered <= allowed and character != " ":
                left_to_bytes.append(character)
        breaks = dict.fromkeys(map(ord, left_to_bytes), "\0")
        items = [part for item in sample for part in item.translate(breaks).split("\0") if part]
        alphabet = len({" ", *counts} - set(left_to_bytes))
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*items, " "]),  # without a piece, a space is not lossless
            model_writer=model,
            model_type="bpe",
            vocab_size=max(vocab_size, RESERVED + alphabet * 5 // 4),
            hard_vocab_limit=False,
            character_coverage=1.0,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            bos_id=-1,
            eos_id=1,
            minloglevel=2,
            num_threads=1,  # Merging is serial, and each further thread keeps memory for good.
        )
        return cls(model.getvalue())

    def encode(self, text: str) -> list[int]:
        first, *others = map(self.processor.encode, text.split(SPACE))
        for ids in others:  # a real U+2581 goes as bytes, or it would come back as a space
            first += [2 + byte for byte in SPACE.encode()] + ids
        return first

    def encode_passages(self, texts: list[str]) -> list[Sequence[int]]:
        encoded = self.processor.encode(texts, num_threads=cores(), return_type="numpy")
        return [
            self.encode(t) if SPACE in t else ids for t, ids in zip(texts, encoded, strict=True)
        ]

    def decoder(self, prompt: Sequence[int] = ()) -> Callable[[int], str]:
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")

        def decode(token: int) -> str:
            if token >= RESERVED:
                return utf8.decode(self.pieces[token].replace(SPACE, " ").encode())
            return utf8.decode(bytes([token - 2])) if token >= 2 else ""

        return decode

    def spellings(self) -> list[str]:
        return [""] * RESERVED + self.pieces[RESERVED:]

    def special_tokens(self) -> list[str]:
        return self.pieces[:2]

    def encode_segments(self, texts: list[list[str]]) -> list[list[list[int]]]:
        special = {piece: [number] for number, piece in enumerate(self.special_tokens())}
        split = [[re.split("(<unk>|</s>)", segment) for segment in text] for text in texts]
        plain = list({part for text in split for parts in text for part in parts[::2]})
        # sentencepiece starts threads for every list, which a few parts never repay.
        if len(plain) < 100:
            ids = {part: self.encode(part) for part in plain}
        else:
            ids = {
                p: np.asarray(i).tolist()
                for p, i in zip(plain, self.encode_passages(plain), strict=True)
            }
        ids |= special
        return [[[i for part in parts for i in ids[part]] for parts in text] for text in split]

    def piece(self, token: int) -> str:
        return self.pieces[token]

    @cached_property
    def files(self) -> dict[str, bytes]:
        # Real spaces in the vocabulary need no normaliser, so transformers is lossless too.
        vocab = {piece.replace(SPACE, " "): i for i, piece in enumerate(self.pieces)}
        merges = [
            (piece[:cut], piece[cut:])
            for piece in list(vocab)[RESERVED:]  # in the order in which they were learned
            for cut in range(1, len(piece))
            if piece[:cut] in vocab and piece[cut:] in vocab
        ]
        exact = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        tokenizer = {
            "version": "1.0",
            "added_tokens": [
                {"id": i, "content": self.pieces[i], "special": True, **exact} for i in (0, 1)
            ],
            "decoder": {
                "type": "Sequence",
                "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}],
            },
            "model": {
                "type": "BPE",
                "unk_token": "<unk>",
                "byte_fallback": True,
                "vocab": vocab,
                "merges": merges,
            },
        }
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "unk_token": "<unk>",
            "bos_token": "</s>",
            "eos_token": "</s>",
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            "trained_by_nanoglu": True,
        }
        return {
            "tokenizer.model": self.model,
            "tokenizer.json": json.dumps(tokenizer, ensure_ascii=False).encode(),
            "tokenizer_config.json": json.dumps(config, indent=2).encode(),
        } | {name: self.stored[name] for name in FILES[2:] if name in self.stored}


class PublishedTokenizer(Tokenizer):
    """Any `tokenizer.json`, run by the tokenizers library."""

    def __init__(self, files: dict[str, bytes], bos: int, eos: int):
        import tokenizers

        self.stored, self.bos, self.eos = files, bos, eos
        self.inner = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        self.inner.no_truncation()
        self.inner.no_padding()
        config = json.loads(files.get("tokenizer_config.json", "{}"))
        self.inner.encode_special_tokens = config.get("split_special_tokens", False)
        self.size = self.inner.get_vocab_size()

    @property
    def files(self) -> dict[str, bytes]:
        return self.stored

    def encode(self, text: str) -> list[int]:
        return self.inner.encode(text).ids

    def encode_passages(self, texts: list[str]) -> list[Sequence[int]]:
        # Some tokenizers put a space before their input. A letter in front takes that space.
        led = ["a" + text if text.startswith(" ") else text for text in texts]
        lead, *encoded = self.inner.encode_batch_fast(["a", *led], add_special_tokens=False)
        pairs = zip(texts, encoded, strict=True)
        return [e.ids[len(lead) :] if text.startswith(" ") else e.ids for text, e in pairs]

    def decoder(self, prompt: Sequence[int] = ()) -> Callable[[int], str]:
        # Each character is decoded after the same letter, so that bytes which are not UTF-8 spoil
        # nothing later. Only the text's first word has none, as it may lose a space.
        letter = self.inner.encode("a", add_special_tokens=False).ids
        before = letter if self.inner.decode(list(prompt[-8:])) else []
        held: list[int] = []

        def decode(token: int) -> str:
            nonlocal before
            held.append(token)
            text = self.inner.decode(before + held)[len(self.inner.decode(before)) :]
            if text.endswith("\ufffd") and len(held) < 32:  # its other bytes may follow
                return ""
            before = letter if text else before
            held.clear()
            return text

        return decode

    def spellings(self) -> list[str]:
        added, pieces = self.inner.get_added_tokens_decoder(), map(self.piece, range(self.size))
        return ["" if i in added or re.fullmatch("<0x..>", p) else p for i, p in enumerate(pieces)]

    def special_tokens(self) -> list[str]:
        return [t.content for t in self.inner.get_added_tokens_decoder().values() if t.special]

    def encode_segments(self, texts: list[list[str]]) -> list[list[list[int]]]:
        # Some tokenizers put a space before their input, which only a text's first segment may get.
        # The others go after a NUL, which takes that space and merges with nothing.
        led = ["\0" * bool(n) + segment for text in texts for n, segment in enumerate(text)]
        lead, *encoded = self.inner.encode_batch_fast(["\0", *led], add_special_tokens=False)
        each = iter(encoded)
        return [[next(each).ids[len(lead) * bool(n) :] for n in range(len(text))] for text in texts]

    def piece(self, token: int) -> str:
        return self.inner.id_to_token(token) or ""


def load_tokenizer(folder: Path, bos: int, eos: int) -> Tokenizer:
    files = {name: (folder / name).read_bytes() for name in FILES if (folder / name).exists()}
    own = b"trained_by_nanoglu" in files.get("tokenizer_config.json", b"")
    if not own and files.get("tokenizer.json", b"").startswith(_OUR_JSON):
        raise UserError(f"{folder / 'tokenizer_config.json'} is missing or damaged")
    name = "tokenizer.model" if own and "tokenizer.model" in files else "tokenizer.json"
    if name not in files:
        raise UserError(f"{folder / name} is missing")
    try:
        for other in files.keys() - {"tokenizer.model", "tokenizer.json", "chat_template.jinja"}:
            json_object(files[other], folder / other)
        if name == "tokenizer.json":
            return PublishedTokenizer(files, bos, eos)
        return OwnTokenizer(files[name] or b"empty", files)
    except (UserError, ImportError):
        raise
    except Exception as error:  # tokenizers raises no narrower kind
        raise UserError(f"{folder / name} is damaged: {error}") from error
