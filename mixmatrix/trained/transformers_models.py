"""A trained `text` run as a language model of transformers, which `generate` and lm-evaluation-harness accept.

Exported folders name the two classes of this module, so those names must stay.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.modeling_outputs import CausalLMOutput

from mixmatrix.errors import Unsupported
from mixmatrix.matrix.cell.checkpoint import save_safetensors, with_weights_of
from mixmatrix.mixers.ops.ordered import real_first
from mixmatrix.mixers.ops.tokens import take
from mixmatrix.registry.plugins.snapshots import source_as_text
from mixmatrix.tasks.predictor import Predictor
from mixmatrix.trained.saved_model import PathLike, open_saved_model

WEIGHTS_FILE, CODE_FILE = "model.safetensors", "modeling_mixmatrix.py"
END_OF_TEXT = "<|endoftext|>"

_CODE = f'''"""This model needs the package mixmatrix, with its extra `hub`."""

from {__name__} import MixmatrixConfig, MixmatrixForCausalLM
'''
_AUTO_MAP = {
    "AutoConfig": "modeling_mixmatrix.MixmatrixConfig",
    "AutoModelForCausalLM": "modeling_mixmatrix.MixmatrixForCausalLM",
}


class MixmatrixConfig(PreTrainedConfig):
    """What other programs ask of a model. The model itself is built from the metadata of its weights' file."""

    model_type = "mixmatrix"


class MixmatrixForCausalLM(PreTrainedModel, GenerationMixin):
    """Has no cache: `generate` runs the whole model on the latest tokens, as many as its context holds.

    Args:
        predictor: the trained model.
        checkpoint: what it was built from.
        source: the source of its plugins, which is saved with the weights.
    """

    config_class = MixmatrixConfig

    def __init__(self, predictor: Predictor, checkpoint: Mapping[str, Any], source: str) -> None:
        end_of_text = predictor.tokenizer.end_of_text  # type: ignore[union-attr]
        tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end_of_text)
        sizes = {"vocab_size": predictor.facts["vocabulary"], "n_positions": predictor.settings.model.context}
        super().__init__(MixmatrixConfig(**tokens, **sizes, auto_map=_AUTO_MAP))
        self.generation_config = GenerationConfig(**tokens, use_cache=False)
        self.predictor, self.checkpoint, self.source = predictor, checkpoint, source
        self.eval()

    @classmethod
    def from_pretrained(
        cls,
        folder: PathLike,
        *,
        plugins: Sequence[PathLike] = (),
        dtype: Any = "auto",
        device_map: Any = None,
        **_: Any,
    ) -> Self:
        """Load an exported folder. `plugins` is that of `mixmatrix.load`."""
        devices = list(device_map.values()) if isinstance(device_map, Mapping) else [device_map or "cpu"]
        if len(devices) > 1 or devices == ["auto"]:
            raise Unsupported("this model runs on one device, so device_map must name one")
        with open_saved_model(Path(folder, WEIGHTS_FILE), None, None, plugins) as saved:
            source = source_as_text(saved.snapshots, saved.scratch) if saved.checkpoint["has_source"] else ""
            model = cls(saved.model(saved.settings({})), saved.checkpoint, source)
        model.generation_config = GenerationConfig.from_pretrained(folder)
        if dtype not in ("auto", None):
            model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        return model.to(devices[0])

    def save_pretrained(self, folder: PathLike, **_: Any) -> None:
        """Write the present weights, with the tokenizer."""
        os.makedirs(folder, exist_ok=True)
        save_safetensors(with_weights_of(self.checkpoint, self.predictor.task), Path(folder, WEIGHTS_FILE), self.source)
        self.config.to_json_file(Path(folder, "config.json"))
        self.generation_config.save_pretrained(folder)
        own_tokenizer = getattr(self.predictor.tokenizer, "tokenizer", None)
        (_byte_tokenizer() if own_tokenizer is None else own_tokenizer).save_pretrained(folder)
        Path(folder, CODE_FILE).write_text(_CODE)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **_: Any
    ) -> CausalLMOutput:
        if input_ids.shape[1] > self.config.n_positions:
            raise Unsupported(f"this model reads at most {self.config.n_positions} tokens, not {input_ids.shape[1]}")
        if attention_mask is None:
            logits = self.predictor(input_ids)
        else:  # the model is causal, so padding that is moved to the end changes nothing before it
            order = real_first(attention_mask.bool())
            logits = take(self.predictor(input_ids.gather(1, order)), order.argsort(1))
        loss = None if labels is None else F.cross_entropy(logits[:, :-1].mT.float(), labels[:, 1:])
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> dict[str, Any]:
        latest = slice(-self.config.n_positions, None)
        mask = None if attention_mask is None else attention_mask[:, latest]
        return {"input_ids": input_ids[:, latest], "attention_mask": mask}

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False


def _byte_tokenizer() -> PreTrainedTokenizerFast:
    """Return a tokenizer in which each byte is the token of its own number, as in the task."""
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    tokenizer = Tokenizer(models.BPE(vocabulary | {END_OF_TEXT: len(vocabulary)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), END_OF_TEXT)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
