"""The names of the files that commands write. They stand here, since every layer meets them."""

# A run
CONFIG = "config.toml"
RECORD = "run.json"
LOG = "metrics.jsonl"
BOARD = "tensorboard"
PLOT = "loss.png"
BEST = "best"
LAST = "last"
CODE = "model.py"
LOCK = ".lock"

# A comparison, beside its runs and a PLOT
PLAN = "plan.json"
REPORT = "report.md"
RESULTS = "results.json"
