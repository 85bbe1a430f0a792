"""Does an edited model see the future? Its loss would then be low, and mean nothing."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from configs.settings import Settings
from data.messages import UserError
from model import Llama
from runtime import probes
from runtime.fast.attention import attention_kernel
from runtime.fast.edits import is_unedited
from runtime.hardware import DTYPES


class _WithoutDropout(TorchFunctionMode):
    """Dropout leaks nothing. But inside an expert, its mask depends on where later tokens go."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.dropout, F.dropout1d, F.dropout2d, F.alpha_dropout):
            return args[0]
        return func(*args, **kwargs or {})


def _last_rows_logits(model: Llama, tokens: Tensor, training: bool) -> Tensor:
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with probes.probing(model), _WithoutDropout():
        logits = model.train(training)(tokens)[-1]
        for name, buffer in model.named_buffers():  # Training mode may update running statistics.
            buffer.copy_(buffers.get(name, buffer))
    return logits


def check_causal(model: Llama, context: int) -> None:
    """Change a text from some position on. The logits before it must stay as they are."""
    if is_unedited(model):
        return
    tokens = probes.tokens(model, min(context, probes.MAX_POSITIONS), rows=2)
    length = tokens.shape[1]
    # Pooling over blocks leaks only inside a block, so some of these are off every round number.
    cuts = sorted({1, 2, 3, length // 2, length // 2 | 1, length - 1} & set(range(1, length)))
    with probes.random_weights(model):  # The real output projections start at zero, and hide it.
        for training in False, True:
            before = _last_rows_logits(model, tokens, training)
            for cut in cuts:
                changed = tokens.clone()
                changed[-1, cut:] = (changed[-1, cut:] + 1) % model.config.vocab_size
                moved = (_last_rows_logits(model, changed, training) - before).norm(dim=-1)
                leaks = (moved > probes.TOLERANCE * before.norm(dim=-1))[:cut].nonzero()
                if len(leaks):
                    raise UserError(
                        f"the model sees the future{' in training mode' * training}: the logits at "
                        f"position {int(leaks[-1])} change with the tokens from position {cut} on "
                        "(counting from 0). Mend model.py, or train it anyway with --allow-future"
                    )


def check_attention(settings: Settings) -> None:
    """The same for attention alone, in the run's own precision and with its fast path."""
    device, dtype = settings.device, DTYPES[settings.precision]
    with probes.seeded(0), attention_kernel(device, settings.precision == "bf16", settings.fast):
        length = min(settings.context, 200)  # Longer than 128, it is computed in bands.
        q, k, v = (torch.randn(1, n, length, 16).to(device, dtype) for n in (2, 1, 1))
        later = v + 100 * (torch.arange(length, device=device) >= length // 2)[:, None]
        before, after = (
            F.scaled_dot_product_attention(q, k, x, is_causal=True, enable_gqa=True)
            for x in (v, later)
        )
    if ((after - before)[:, :, : length // 2].abs() > 0.1).any():
        raise UserError(
            f"attention in {settings.precision} sees the future: position {length // 2 - 1} takes "
            "from the next. Mend runtime/fast/attention.py, or try --no-fast or --precision fp32"
        )
