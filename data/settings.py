"""The settings that say which text to read, and how to tokenize it."""

import os
from dataclasses import dataclass, field


@dataclass(frozen=True)
class DataSettings:
    data: tuple[str, ...] = ()
    """Files, folders, archives, globs, URLs, or Hub datasets as owner/name[:config[:split]].
    Without it, the source of Python's standard library."""
    val_data: tuple[str, ...] = ()
    """Held-out text. Without it, 10% of --data is split off."""
    text_field: str | None = None
    """Where a table's text is: a column's name or number, or a dotted path such as data.text."""
    split_on: str | None = field(default=None, kw_only=True)
    """Start a document at each of these, such as a newline (\\n) or <|endoftext|>."""
    encoding: str = "utf-8"
    """The encoding of the text files."""
    max_bytes: int | None = None
    """Read no more than this much of --data."""
    val_bytes: int = 200_000
    """Hold out no more than this much, so that evaluation stays cheap."""
    vocab_size: int = 4096
    """Tokens to learn. A small text gives fewer, a large alphabet more."""
    fit_vocab: bool = field(default=False, kw_only=True)
    """Learn fewer than --vocab-size tokens from a text that is small enough to overfit them."""
    tokenizer: str = field(default="bpe", kw_only=True)
    """bpe learns --vocab-size tokens, chars has one for each character, and a run, checkpoint
    folder or Hub name uses that model's."""

    def __post_init__(self) -> None:
        for name in "data", "val_data":  # a string or a Path is one source, not many letters
            given = getattr(self, name)
            sources = [given] if isinstance(given, str | os.PathLike) else given
            object.__setattr__(self, name, tuple(map(os.fspath, sources)))

    def tokens_to_learn(self, text_bytes: int) -> int:
        """A larger vocabulary has rarer tokens, which a model learns by heart. 1 MB suits 6,144."""
        suitable = 256 * max(2, round(24 * (text_bytes / 1e6) ** 0.75))
        return min(self.vocab_size, suitable) if self.fit_vocab else self.vocab_size
