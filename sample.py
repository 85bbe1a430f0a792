"""Generate text from a checkpoint.

`generate_tokens` is the loop, and `sample_token` picks each token. The rest turns a prompt into
tokens, and tokens back into text. Shapes: B = samples, T = positions and V = vocab_size.
"""

from runtime import startup  # noqa: F401  # isort: skip  # It sets threads up before torch loads.

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from analysis.copying import print_copies
from common.messages import command
from data.tokenizer import Tokenizer
from model import Llama
from runtime import checks
from runtime.chat import converse
from runtime.generation import Prompt, Sample, Sampling, grouped_by_length, ways_to_begin
from runtime.sample_flags import open_model, read_flags
from runtime.terminal import print_samples, typed_lines


def sample_token(logits: Tensor, how: Sampling, generator: torch.Generator) -> Tensor:
    """One token for each row of logits: (B, V) to (B, 1)."""
    if how.temperature < 1e-6:  # Greedy decoding always takes the likeliest token.
        return logits.argmax(-1, keepdim=True)
    # A temperature below 1 makes the likely tokens likelier, and one above 1 evens them out.
    logits = logits / how.temperature
    if how.top_k == 0 and how.top_p == 1:  # Both are off.
        return draw(logits.softmax(-1), generator)

    # Top-k keeps the k likeliest tokens. `topk` also sorts them, which top-p needs.
    k = logits.shape[-1]
    if 0 < how.top_k < k:
        k = how.top_k
    logits, ids = logits.topk(k)
    probabilities = logits.softmax(-1)
    # Top-p keeps a token while the likelier ones add up to less than p.
    likelier = probabilities.cumsum(-1) - probabilities
    probabilities[likelier >= how.top_p] = 0
    return ids.gather(-1, draw(probabilities, generator))  # For each row, this is ids[drawn].


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """A random place in each row, by its probability. It is torch.multinomial, but much faster.

    Laid end to end, the probabilities (0.2, 0.5, 0.3) end at (0.2, 0.7, 1.0). A random point such
    as 0.6 lies beyond one of those ends, so it falls on place 1.
    """
    ends = probabilities.cumsum(-1)
    fraction = 1 - torch.rand(len(ends), 1, generator=generator)  # above 0, and up to 1
    point = fraction * ends[:, -1:]  # After top-p, the last end is less than 1.
    return (ends < point).sum(-1, keepdim=True)


@torch.inference_mode()  # It is torch.no_grad(), and a little faster.
def generate_tokens(
    model: Llama, tokens: Tensor, how: Sampling, generator: torch.Generator
) -> Iterator[list[int]]:
    """Extend the prompts (B, T), and yield each step's B new tokens."""
    device, context = checks.device_of(model), model.config.context
    capacity = min(context, tokens.shape[1] + how.max_new_tokens)
    use_cache = checks.suits_cache(model, capacity)  # False if an edit makes the cache wrong.

    tokens, cache = tokens[:, -context:].to(device), None
    for _ in range(how.max_new_tokens):
        if tokens.shape[1] > context:  # The context is full, so start again from its later half.
            tokens, cache = tokens[:, -max(1, context // 2) :], None
        if use_cache:
            if cache is None:  # It is the KVCache of the model.py that this model was built from.
                cache = checks.code_of(model).KVCache(model.config, len(tokens), capacity, device)
            # The model reads what its cache lacks: first the prompt (prefill), then each new token.
            logits = model(tokens[:, cache.length :], cache=cache, last_only=True)[:, -1]
        else:
            logits = model(tokens)[:, -1]
        new = sample_token(logits.cpu(), how, generator)  # The generator is on the CPU.
        tokens = torch.cat([tokens, new.to(device)], 1)
        yield new.flatten().tolist()


def stream(model: Llama, tokenizer: Tokenizer, how: Sampling) -> Iterator[tuple[int, str]]:
    """Continue `how.prompt`, and yield (a sample's number, more of its text)."""
    generator = how.generator()  # of random numbers, from the seed
    # Token healing: "the lad" may be the beginning of "the ladder", in which " ladder" is one
    # token. So each sample first draws one of the ways to spell its prompt, as it draws a token.
    prompts, log_probabilities = ways_to_begin(model, tokenizer, how)
    samples = []
    for number in range(how.num_samples):
        choice = sample_token(log_probabilities.view(1, -1), how, generator)
        samples.append(Sample(number, tokenizer, prompts[int(choice)], how))
    for batch in grouped_by_length(samples):
        yield from write_samples(model, batch, how, generator)


def write_samples(
    model: Llama, samples: list[Sample], how: Sampling, generator: torch.Generator
) -> Iterator[tuple[int, str]]:
    """Give each sample its tokens until all have ended, and yield the text that they make."""
    for sample in samples:
        if sample.first_text:  # Token healing has chosen "der" after "the lad".
            yield sample.number, sample.first_text
    prompts = torch.tensor([sample.prompt_ids for sample in samples])
    for new_tokens in generate_tokens(model, prompts, how, generator):
        for sample, token in zip(samples, new_tokens, strict=True):
            if not sample.ended:
                yield sample.number, sample.add(token)  # `add` gives its text, and sees the end.
        if all(sample.ended for sample in samples):
            break


def continue_ids(
    model: Llama, tokenizer: Tokenizer, ids: list[int], how: Sampling
) -> Iterator[str]:
    """One sample that goes on from exactly these tokens, as the answer in a chat does."""
    sample = Sample(0, tokenizer, Prompt(ids), replace(how, prompt=""))  # The ids replace its text.
    for _, text in write_samples(model, [sample], how, how.generator()):
        yield text


@command  # It passes the command line in, and shows a user's mistake as one line.
def main(argv: list[str]) -> None:
    flags = read_flags(argv)
    model, checkpoint = open_model(flags)
    tokenizer, how = checkpoint.tokenizer, flags.sampling
    if flags.chat:

        def answer(ids: list[int]) -> Iterator[str]:
            return continue_ids(model, tokenizer, ids, how)

        converse(answer, tokenizer, model.config.context, how, flags.system)
    elif flags.interactive:
        for prompt in typed_lines(how.prompt):
            how = replace(how, prompt=prompt)
            print_samples(stream(model, tokenizer, how), how)
    elif flags.copies:  # Mark what the samples copy from the training text.
        print_copies(stream(model, tokenizer, how), how, checkpoint)
    else:
        print_samples(stream(model, tokenizer, how), how)


if __name__ == "__main__":
    main()
