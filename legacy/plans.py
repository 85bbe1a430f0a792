"""What keeps the plans of stored comparisons, and so the names of their folders, as they were."""

from typing import Any

# Settings that came later than plan.json, and later than --across. They are left out of what is
# stored and digested while they are at their defaults.
NEWER_THAN_ACROSS = {"fast", "negatives", "milestones", "fit_vocab", "refresh_embedding"}
NEWER_THAN_PLANS = {"split_on", "tokenizer", "size", "minutes"} | NEWER_THAN_ACROSS


def first_recipe(given: dict[str, Any]) -> dict[str, Any]:
    """Where the first release's `compare` preset differed, if these flags use that preset."""
    config = given.get("config")
    on_preset = config == "compare" or not (config or given.get("init_from"))
    return {"embed_init": 0.0, "warmup": 0.1, "decay": 0.6} if on_preset else {}


def as_first_stored(plan: dict[str, Any]) -> dict[str, Any]:
    """The first release had no --embed-init."""
    return {name: value for name, value in plan.items() if not name.startswith("--embed-init ")}
