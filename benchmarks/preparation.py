"""Time and peak memory of preparing 50 MB and 500 MB of text, and of training on the result.

python -m benchmarks.preparation [MEGABYTES]

The text is the standard library's source, repeated. It needs 30 times MEGABYTES of disk.
"""

import os
import sys
import time
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import describe_machine, in_own_process, peak_megabytes, seconds, table
from configs.settings import Settings
from data import corpus, text
from data.tokenizer import OwnTokenizer

LAYOUTS = "one file", "one line", "many files"


def write_text(folder: Path, layout: str, megabytes: int) -> None:
    folder.mkdir()
    left = megabytes * 10**6
    for number, source in enumerate(cycle(text.standard_library())):
        content = Path(source).read_text("utf-8")[:left]
        with (folder / f"{number if layout == 'many files' else 0}.txt").open("ab") as file:
            left -= file.write(
                content.replace("\n", " " if layout == "one line" else "\n").encode()
            )
        if left <= 0:
            break
    time.sleep(2)  # the cache does not trust the date of a file that was written a moment ago


def preparing(folder: Path) -> tuple[float, float]:
    settings = Settings(data=(str(folder),))
    return seconds(lambda: corpus.prepare(settings)), peak_megabytes()


def training(folder: Path) -> tuple[float, float]:
    """The time from before importing torch to the end of the first step, and the peak memory.

    The default preset has another vocabulary than `preparing`, so this prepares the text again.
    """
    start, ends = time.perf_counter(), []
    from runtime.store.options import read_options
    from train import train

    settings, _ = read_options(["--data", str(folder), "--steps", "20", "--out", f"{folder}-run"])
    train(settings, on_step=lambda step, figures: ends.append(time.perf_counter()))
    return ends[0] - start, peak_megabytes()


def tokenizing(folder: Path) -> tuple[float, float]:
    """MB/s from file to file, and of one call of sentencepiece on the same text in memory."""
    tokenizer = corpus.prepare(Settings(data=(str(folder),))).tokenizer
    assert isinstance(tokenizer, OwnTokenizer)
    source = folder / "0.txt"
    passages = [part for parts in text.passages(source) for part in parts]
    ours = seconds(lambda: corpus.tokenize(source, tokenizer, folder.with_name("tokens")))
    theirs = seconds(lambda: tokenizer.processor.encode(passages, num_threads=os.cpu_count()))
    return source.stat().st_size / 1e6 / ours, source.stat().st_size / 1e6 / theirs


def main() -> None:
    small = int(sys.argv[1]) if sys.argv[1:] else 50
    rows = [["", "MB", "prepare s", "peak MB", "to step 1 s", "training peak MB"]]
    for layout in LAYOUTS:
        for megabytes in small, 10 * small:
            with TemporaryDirectory() as scratch:
                os.environ["NANOGLU_CACHE"], folder = f"{scratch}/cache", Path(scratch, "text")
                write_text(folder, layout, megabytes)
                figures = *in_own_process(preparing, folder), *in_own_process(training, folder)
                rows.append([layout, str(megabytes), *(f"{figure:,.1f}" for figure in figures)])
                if (layout, megabytes) == (LAYOUTS[0], small):
                    ours, theirs = in_own_process(tokenizing, folder)
    print(f"{describe_machine()}\n\n{table(*rows)}\n")
    print(f"tokenizing {ours:.1f} MB/s, {ours / theirs:.0%} of sentencepiece's {theirs:.1f} MB/s")


if __name__ == "__main__":
    main()
