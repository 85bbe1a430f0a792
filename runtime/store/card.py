"""README.md in a checkpoint: its model card, which says nothing of this machine or of the text."""

import zlib
from pathlib import Path
from typing import Any

from common.files import write_whole
from common.messages import count
from model import Llama
from runtime.store.architectures import EDITED

CARD = "README.md"


def write_card(
    folder: Path, model: Llama, stored: dict[str, Any], metadata: dict[str, Any]
) -> None:
    """`stored` is its config.json. A card that the user has changed stays as it is."""
    if (path := folder / CARD).exists():
        before = path.read_text("utf-8", "replace")
        if before != _signed(before.rpartition("<!--")[0]):
            return
    config, is_edited = model.config, stored["model_type"] == EDITED
    rows = {
        "Architecture": "its own, in `model.py`" if is_edited else stored["model_type"],
        "Parameters": f"{sum(weight.numel() for weight in model.parameters()):,}",
        "Shape": f"dim {config.dim}, {count(config.layers, 'layer')}, "
        f"{count(config.heads, 'head')} on {config.kv_heads} KV",
        "FFN": f"`{config.ffn}`, {config.width:,} wide",
        "Context and vocabulary": f"{config.context:,} and {config.vocab_size:,} tokens",
    }
    if "step" in metadata:
        rows["Step"] = f"{metadata['step']:,}"
    if "val_bpb" in metadata:
        rows["Score on its own held-out text"] = (
            f"{metadata['val_bpb']:.3f} bits a byte, {metadata['val_loss']:.3f} nats a token"
        )
    table = "\n".join(f"| {name} | {value} |" for name, value in rows.items())
    trust = ", trust_remote_code=True" if is_edited else ""
    warning = " Loading it runs its `model.py`, so read that first." if is_edited else ""
    text = f"""---
library_name: transformers
pipeline_tag: text-generation
tags: [nanoglu]
---

# A language model trained with nanoglu

| | |
|---|---|
{table}

`name`, below, is this folder or its name on the Hub.{warning}

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(name{trust})
tokenizer = AutoTokenizer.from_pretrained(name{trust})
ids = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=20)
print(tokenizer.decode(ids[0], skip_special_tokens=True))
```

"""
    write_whole(path, _signed(text))


def _signed(text: str) -> str:
    return f"{text}<!-- {zlib.crc32(text.encode()):08x} -->\n"
