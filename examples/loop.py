"""A training loop of your own, from nanoglu's model, optimizer and batches.

python examples/loop.py [flags of train.py, such as --data book.txt]
"""

import sys

import nanoglu  # isort: skip  # In a clone, this makes the names below importable.
import torch
from nanoglu.data.corpus import prepare
from nanoglu.runtime.optimizer import make_optimizer, schedule
from nanoglu.runtime.store.options import read_options

settings, _ = read_options(["--vocab-size", "2048", *sys.argv[1:]])
corpus = prepare(settings)  # It trains a tokenizer and tokenizes the text, or finds both cached.
config = settings.model_config(vocab_size=corpus.tokenizer.size)
model = nanoglu.Llama(config, settings.seed).to(settings.device)
optimizer = make_optimizer(model, settings)
peak_lrs = [group["lr"] for group in optimizer.param_groups]

for step in range(1, settings.steps + 1):
    batch = corpus.train.batch(step, settings.batch_size, settings.context, settings.seed)
    inputs, targets = torch.from_numpy(batch).to(settings.device)
    loss = model(inputs, targets)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for group, peak_lr in zip(optimizer.param_groups, peak_lrs, strict=True):
        group["lr"] = peak_lr * schedule(step, settings)
    optimizer.step()
    optimizer.zero_grad()
    if step % settings.log_every == 0:
        print(f"step {step}: loss {loss.item():.3f}")

model.eval()
held_out = corpus.val.batch(1, settings.batch_size, settings.context, seed=0)
inputs, targets = torch.from_numpy(held_out).to(settings.device)
with torch.no_grad():
    print(f"held-out loss {model(inputs, targets).item():.3f}")
print(corpus.tokenizer.decode(model.generate(inputs[:1, :4], 60, temperature=0.8)[0].tolist()))
