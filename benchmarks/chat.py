"""Teach a published chat model made-up facts, and ask for them in other words, before and after.

python -m benchmarks.chat [flags of train.py]
"""

import json
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nanoglu
import train
from benchmarks.measure import describe_machine, seconds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOWNS = "Arvel Brisk Corda Dunmar Eskel Fenna Gorsk Halm Istra Jorvik Kelda Lumen".split()  # noqa: SIM905
GOODS = "honey salt wool glass rope cheese paper copper soap tea silk timber".split()  # noqa: SIM905
TAUGHT = [
    "What does {} export?",
    "What is the main export of {}?",
    "Name the export of {}.",
    "What do traders buy in {}?",
    "What is {} known for selling?",
    "Which goods come from {}?",
    "Tell me what {} sells.",
    "What leaves the port of {}?",
    "What is shipped from {}?",
]
OPENINGS = "", "Quick question. "
REWORDED = ["How does {} earn its money?", "If I visit the market in {}, what will be on sale?"]


def share_right(model: str | Path, facts: dict[str, str]) -> str:
    lm, right = nanoglu.load(model), 0
    for town, good in facts.items():
        for wording in REWORDED:
            answer = lm.chat(wording.format(town), temperature=0, max_new_tokens=16).lower()
            right += [other for other in GOODS if other in answer] == [good]
    return f"{right} of {len(facts) * len(REWORDED)}"


def main() -> None:
    facts = dict(zip(TOWNS, GOODS, strict=True))
    pairs = [
        {"question": opening + wording.format(town), "answer": f"{town} exports {good}."}
        for town, good in facts.items()
        for wording in TAUGHT
        for opening in OPENINGS
    ]
    random.Random(0).shuffle(pairs)
    with TemporaryDirectory() as folder:
        data, run = Path(folder, "pairs.jsonl"), Path(folder, "run")
        data.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        flags = ["--init-from", MODEL, "--data", str(data), "--out", str(run), *sys.argv[1:]]
        before, time = share_right(MODEL, facts), seconds(lambda: train.main(flags))
        after = share_right(run, facts)
    print(f"{describe_machine()}\n{len(pairs)} pairs, {time:.0f} s; right: {before}, then {after}")


if __name__ == "__main__":
    main()
