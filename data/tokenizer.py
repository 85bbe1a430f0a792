"""A lossless sentencepiece tokenizer, and what every tokenizer offers."""

import codecs
import hashlib
import io
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import sentencepiece

from common.files import cores

SPACE = "\u2581"  # how sentencepiece writes a space
RESERVED = 2 + 256  # <unk>, </s> and the bytes
CONFIG, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
GENERATION = "generation_config.json"
FILES = "tokenizer.model", "tokenizer.json", CONFIG, "special_tokens_map.json", TEMPLATE, GENERATION


class Tokenizer(ABC):
    files: dict[str, bytes]  # what a checkpoint stores, by name
    size: int
    bos: int  # It comes before a document.
    eos: int  # It comes after one. In our own vocabularies they are the same token.
    other_ends: Sequence[int] = ()  # other tokens that end a document or an answer
    # How prompts begin depends on what the model has trained on: see `choose_start`.
    uses_bos: bool = False
    opening: int | None = None  # Without BOS, this token stands for an empty prompt.

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """A text's ids, as transformers would give them."""

    @abstractmethod
    def encode_passages(self, texts: list[str]) -> list[Sequence[int]]:
        """The ids of stretches of a longer text, with nothing added, on every core."""

    @abstractmethod
    def decoder(self, prompt: Sequence[int] = ()) -> Callable[[int], str]:
        """A function from each id after `prompt` to the whole characters that it completes."""

    @abstractmethod
    def piece(self, token: int) -> str:
        """A token as the vocabulary writes it."""

    @abstractmethod
    def spellings(self) -> list[str]:
        """Every token's piece, or "" for a byte or a special token."""

    @abstractmethod
    def token_bytes(self) -> list[bytes]:
        """What each token adds to a text. A special token adds nothing."""

    @abstractmethod
    def with_files(self, files: dict[str, bytes]) -> "Tokenizer":
        """The same tokens, with other files beside them."""

    def decode(self, ids: Iterable[int]) -> str:
        """The text of ids, without the tokens that mark documents."""
        return "".join(map(self.decoder(), map(int, ids)))

    def stored(self, name: str) -> dict[str, Any]:
        return {**json.loads(self.files.get(name, "{}"))}

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.files["tokenizer.json"]).hexdigest()

    @property
    def template(self) -> str:
        """The chat template, if it has one."""
        stored = self.stored(CONFIG).get("chat_template") or ""
        if isinstance(stored, list):
            stored = next((one["template"] for one in stored if one["name"] == "default"), "")
        return self.files.get(TEMPLATE, b"").decode(errors="replace") or stored

    @property
    def line_end(self) -> int | None:
        """`opening`, if it ends a line. Then it comes before every prompt."""
        ends_line = self.opening is not None and self.decode([self.opening]).endswith("\n")
        return self.opening if ends_line else None

    @property
    def before_prompts(self) -> int | None:
        """The token that comes before every prompt, here and in other programs."""
        return self.bos if self.uses_bos else self.line_end

    def is_token(self, text: str) -> bool:
        """Whether a text, such as "</s>", is read as the one token of that name."""
        ids = self.encode_passages([text])[0]
        return len(ids) == 1 and self.piece(int(ids[0])) == text

    def unknown_share(self, texts: list[str]) -> float:
        """Of the texts' characters, those that become <unk>."""
        return 0.0

    @property
    def ends(self) -> list[int]:
        """Every token that ends a sample, `eos` first."""
        more = self.stored(GENERATION).get("eos_token_id")
        ends = [self.eos, *self.other_ends, *(more if isinstance(more, list) else [more])]
        return [end for end in dict.fromkeys(ends) if end in range(self.size)]


class OwnTokenizer(Tokenizer):
    """BPE with byte fallback and no normalisation, so that any text round-trips."""

    def __init__(self, model: bytes, stored: dict[str, bytes] | None = None):
        self.model = model
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.size = self.processor.vocab_size()
        self.bos = self.eos = self.processor.eos_id()
        self.pieces: list[str] = self.processor.id_to_piece(list(range(self.size)))
        beside = {name: file for name, file in (stored or {}).items() if name in FILES[2:]}
        self.files = self._for_transformers() | beside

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
            num_threads=2,  # Merging is serial, and each further thread keeps memory for good.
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

    def token_bytes(self) -> list[bytes]:
        pieces = [piece.replace(SPACE, " ").encode() for piece in self.pieces[RESERVED:]]
        return [b"", b"", *(bytes([byte]) for byte in range(256)), *pieces]

    def piece(self, token: int) -> str:
        return self.pieces[token]

    def with_files(self, files: dict[str, bytes]) -> Tokenizer:
        return OwnTokenizer(self.model, self.files | files)

    def _for_transformers(self) -> dict[str, bytes]:
        # Real spaces in the vocabulary need no normaliser, so transformers is lossless too.
        vocab = {piece.replace(SPACE, " "): i for i, piece in enumerate(self.pieces)}
        merges = [
            (piece[:cut], piece[cut:])
            for piece in list(vocab)[RESERVED:]  # in the order in which they were learned
            for cut in range(1, len(piece))
            if piece[:cut] in vocab and piece[cut:] in vocab
        ]
        exact = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        decoders = [{"type": "ByteFallback"}, {"type": "Fuse"}]
        model = {"type": "BPE", "unk_token": "<unk>", "byte_fallback": True}
        tokenizer = {
            "version": "1.0",
            "added_tokens": [
                {"id": i, "content": self.pieces[i], "special": True, **exact} for i in (0, 1)
            ],
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": model | {"vocab": vocab, "merges": merges},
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
            CONFIG: json.dumps(config, indent=2).encode(),
        }
