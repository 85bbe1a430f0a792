"""`nanoglu VERB ...` runs VERB.py, as `python VERB.py ...` does in a clone."""

import importlib
import sys

import nanoglu

VERBS = {
    "train": "train a model, or resume or fine-tune one",
    "sample": "generate text from a model",
    "eval": "score a model on held-out text",
    "compare": "say which FFN or setting is better, with error bars",
    "export": "write a model as GGUF, for llama.cpp",
}


def main() -> None:
    verb, *arguments = sys.argv[1:] or [""]
    if verb not in VERBS:
        usage = "usage: nanoglu VERB [--help]\n\n" + "\n".join(f"  {v:9}{VERBS[v]}" for v in VERBS)
        print(usage)
        sys.exit(verb not in ("-h", "--help"))
    sys.argv = [f"nanoglu {verb}", *arguments]
    importlib.import_module(verb if nanoglu.CLONE else f"nanoglu.{verb}").main()


if __name__ == "__main__":
    main()
