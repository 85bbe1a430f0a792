"""An edited nanoglu model for transformers, which runs this copy under trust_remote_code=True.

It needs the checkpoint's model.py beside it, and nothing of nanoglu.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import cached_file

from .model import ModelConfig


class NanogluConfig(PretrainedConfig):
    model_type = "nanoglu"


class NanogluForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = NanogluConfig

    def __init__(self, config: NanogluConfig):
        super().__init__(config)
        stored = config.nanoglu_model
        values: Any = {
            n: tuple(v) if isinstance(v, list) else v for n, v in stored["config"].items()
        }
        model_class = getattr(sys.modules[ModelConfig.__module__], stored["class"])
        self.inner = model_class(ModelConfig(**values), None)
        self.generation_config.use_cache = False  # An edit may need more than a cache keeps.

    @classmethod
    def from_pretrained(cls, name: str, config: Any = None, **options: Any) -> Any:
        """model.py builds the model, and knows by which names its weights are stored."""
        where = "revision", "subfolder", "cache_dir", "token", "local_files_only"
        hub = {key: options[key] for key in where if key in options}
        model = cls(config or NanogluConfig.from_pretrained(name, **hub))
        weights = load_file(cached_file(name, "model.safetensors", **hub))
        for key, weight in model.inner.named_weights():
            weight.copy_(weights.pop(key))
        if weights:
            raise ValueError(f"model.py has no place for {', '.join(weights)}")
        # It stays in fp32 on one device, whatever `dtype` says.
        device = options.get("device_map") or "cpu"
        if isinstance(device, dict):
            device = next(iter(device.values()))
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        return model.to(device).eval()

    def tie_weights(self, *arguments: Any, **options: Any) -> None:
        """model.py does that itself."""

    def get_input_embeddings(self) -> Any:
        return self.inner.embed_tokens

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **_: Any,
    ) -> CausalLMOutputWithPast:
        if attention_mask is None or attention_mask.all():
            logits = self.inner(input_ids)
        else:  # model.py knows no padding, so each row goes alone, without its own.
            shape = *input_ids.shape, self.config.vocab_size
            logits = torch.zeros(shape, device=input_ids.device)
            for row, is_real in enumerate(attention_mask.bool()):
                if is_real.any():
                    logits[row, is_real] = self.inner(input_ids[row, is_real][None])[0].float()
        loss = None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return CausalLMOutputWithPast(loss=loss, logits=logits)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> dict[str, Any]:
        """Each step reads as much of the text as the context holds."""
        last = slice(-self.config.max_position_embeddings, None)
        mask = None if attention_mask is None else attention_mask[:, last]
        return {"input_ids": input_ids[:, last], "attention_mask": mask}
