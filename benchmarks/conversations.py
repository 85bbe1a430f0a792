"""Speed and memory of preparing conversations, and the time of a chat's prompt as it grows.

python -m benchmarks.conversations

The conversations are made of lines of the standard library's source.
"""

import json
import os
import random
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import describe_machine, in_own_process, peak_megabytes, seconds, table
from configs.settings import Settings
from data import corpus
from data.chat import packing
from data.text import standard_library

CASES = (10_000, 20), (100_000, 20), (100_000, 2)  # rows, and lines in an answer


def write_rows(path: Path, rows: int, length: int) -> None:
    text = "".join(Path(file).read_text("utf-8") for file in standard_library()[:200])
    lines, rng = [line for line in text.splitlines(keepends=True) if line.strip()], random.Random(0)
    with path.open("w") as file:
        for _ in range(rows):
            question, *answer = rng.choices(lines, k=1 + length)
            print(json.dumps({"prompt": question, "completion": "".join(answer)}), file=file)


def preparing(path: Path) -> list[str]:
    settings = Settings(data=(str(path),))
    whole = seconds(lambda: corpus.prepare(settings).train.epoch(1024))
    tokenizer = corpus.prepare(settings).tokenizer
    summary = corpus.read_and_split(
        [path], [], settings, corpus.choose_reader(settings), path.parent
    )
    size = summary["texts"]["train"]["size"] / 1e6
    took = seconds(
        lambda: packing.tokenize(path.with_name("train"), tokenizer, path.with_name("ids"))
    )
    return [f"{size:.1f}", f"{size / took:.2f}", f"{whole:.1f}", f"{peak_megabytes():.0f}"]


def asking(path: Path) -> str:
    from runtime.chat import encode_chat

    tokenizer, times = corpus.prepare(Settings(data=(str(path),))).tokenizer, []
    exchange = [{"role": role, "content": "A line of a chat."} for role in ("user", "assistant")]
    for turns in 10, 150, 1500:
        took = seconds(partial(encode_chat, tokenizer, (exchange * turns)[:-1], 256, 64), 5, 1)
        times.append(f"{1000 * took:.0f} ms after {turns:,} turns")
    return ", ".join(times)


def main() -> None:
    rows = [["rows", "MB", "tokenizing, MB/s", "all of preparing, s", "peak MB"]]
    for count, length in CASES:
        with TemporaryDirectory() as folder:
            os.environ["NANOGLU_CACHE"], path = f"{folder}/cache", Path(folder, "rows.jsonl")
            write_rows(path, count, length)
            rows.append([f"{count:,}", *in_own_process(preparing, path)])
            if (count, length) == CASES[0]:
                prompts = in_own_process(asking, path)
    print(f"{describe_machine()}\n\n{table(*rows)}\n\nA chat's prompt takes {prompts}")


if __name__ == "__main__":
    main()
