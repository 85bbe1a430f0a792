"""Does a gate help where the answer is exact? Train on sums, and compare `val_exact`.

python examples/arithmetic.py [DIGITS [STEPS [SEEDS]]]
"""

import json
import random
import sys
from pathlib import Path

import nanoglu

digits, steps, seeds = [*map(int, sys.argv[1:]), *(3, 500, 12)[len(sys.argv[1:]) :]]

# No sum comes twice, so a held-out one has never been trained on.
pairs = random.Random(0).sample(range(100**digits), min(100**digits, 60_000))
sums = (divmod(pair, 10**digits) for pair in pairs)
rows = ({"prompt": f"{a}+{b}=", "completion": str(a + b)} for a, b in sums)
data = Path(f"runs/sums-{digits}.jsonl")
data.parent.mkdir(exist_ok=True)
data.write_text("".join(json.dumps(row) + "\n" for row in rows))

recipe = {"data": data, "tokenizer": "chars", "val_bytes": 50_000, "steps": steps, "lr": 0.04}
recipe |= {"dim": 48, "kv_heads": 2, "context": 32, "batch_size": 64, "embed_init": 0.0}
results = nanoglu.compare(
    ffn=["swiglu", "gelu"], metric="val_exact", seeds=seeds, processes=2, **recipe
)
assert results
for variant in results["variants"]:
    print(variant["name"], "gets", *(f"{share:.1%}" for share in variant["val_exact"]))
lm = nanoglu.load(results["folder"] / "swiglu-seed0")
print("123+456=" + lm.chat("123+456=", temperature=0))
