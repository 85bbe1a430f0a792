"""The tokenizers that published models bring."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from common.messages import UserError
from data.tokenizer import CONFIG, Tokenizer

OURS = b'{"version": "1.0", "added_tokens": [{"id": 0, "content": "<unk>", "special": true'
# GPT-2's way to write bytes: a printable one is itself, and the others follow from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTES = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_OTHERS)}


class PublishedTokenizer(Tokenizer):
    """Any `tokenizer.json`, run by the tokenizers library."""

    def __init__(self, files: dict[str, bytes], bos: int, eos: int):
        import tokenizers

        self.files, self.bos, self.eos = files, bos, eos
        self.inner = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        self.inner.no_truncation()
        self.inner.no_padding()
        config = json.loads(files.get("tokenizer_config.json", "{}"))
        self.inner.encode_special_tokens = config.get("split_special_tokens", False)
        self.size = max(self.inner.get_vocab().values()) + 1

    def with_files(self, files: dict[str, bytes]) -> Tokenizer:
        return PublishedTokenizer(self.files | files, self.bos, self.eos)

    def encode(self, text: str) -> list[int]:
        return self.inner.encode(text).ids

    def encode_passages(self, texts: list[str]) -> list[Sequence[int]]:
        # Some tokenizers put a space before their input. A letter in front takes that space.
        led = ["a" + text if text.startswith(" ") else text for text in texts]
        lead, *encoded = self.inner.encode_batch_fast(["a", *led], add_special_tokens=False)
        pairs = zip(texts, encoded, strict=True)
        return [e.ids[len(lead) :] if text.startswith(" ") else e.ids for text, e in pairs]

    def decode(self, ids: Iterable[int]) -> str:
        return self.inner.decode([*map(int, ids)])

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

    def token_bytes(self) -> list[bytes]:
        letter = self.inner.encode("a", add_special_tokens=False).ids
        before = len(self.inner.decode(letter))  # After a letter, a token keeps its space.
        found = []
        for token, text in enumerate(
            self.inner.decode_batch([[*letter, n] for n in range(self.size)])
        ):
            piece = self.piece(token)
            if re.fullmatch("<0x..>", piece):
                found.append(bytes.fromhex(piece[3:5]))
            elif "\ufffd" in text and set(piece) <= BYTES.keys():  # It is a part of a character.
                found.append(bytes(map(BYTES.__getitem__, piece)))
            else:
                found.append(text[before:].encode())
        return found

    def unknown_share(self, texts: list[str]) -> float:
        model = self.stored("tokenizer.json")["model"]
        unknown = model.get("unk_id", self.inner.token_to_id(model.get("unk_token") or ""))
        lost = 0
        for encoded in self.inner.encode_batch(texts, add_special_tokens=False):
            pairs = zip(encoded.ids, encoded.offsets, strict=True)
            lost += sum(end - start for token, (start, end) in pairs if token == unknown)
        return lost / max(1, sum(map(len, texts)))

    def special_tokens(self) -> list[str]:
        return [t.content for t in self.inner.get_added_tokens_decoder().values() if t.special]

    def encode_segments(self, texts: list[list[str]]) -> list[list[list[int]]]:
        # Some tokenizers put a space before their input, which only a text's first segment may get.
        # The others go after a NUL, which takes that space and merges with nothing.
        led = [f"\0{segment}" if n else segment for text in texts for n, segment in enumerate(text)]
        lead, *encoded = self.inner.encode_batch_fast(["\0", *led], add_special_tokens=False)
        each, found = iter(encoded), []
        for text in texts:
            segments = [next(each).ids for _ in text]
            found.append(segments[:1] + [ids[len(lead) :] for ids in segments[1:]])
        return found

    def piece(self, token: int) -> str:
        return self.inner.id_to_token(token) or ""


def read_tokenizer(folder: Path, files: dict[str, bytes], bos: int, eos: int) -> Tokenizer:
    if "tokenizer.json" not in files:
        raise UserError(f"{folder / 'tokenizer.json'} is missing")
    if files["tokenizer.json"].startswith(OURS) and b"trained_by_nanoglu" not in files.get(
        CONFIG, b""
    ):
        raise UserError(f"{folder / CONFIG} is missing or damaged")
    try:
        return PublishedTokenizer(files, bos, eos)
    except ImportError:
        raise
    except Exception as error:  # tokenizers raises no narrower kind.
        raise UserError(f"{folder / 'tokenizer.json'} is damaged: {error}") from error
