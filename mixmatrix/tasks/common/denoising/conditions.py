"""Embed classes and captions as a `Condition`. A sample for which `dropped` [B] is True gets no condition."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mixmatrix.errors import UsageError, one_line
from mixmatrix.extras import require
from mixmatrix.tasks.common.denoising.dit import Condition, sinusoids, xavier_linear
from mixmatrix.tasks.common.denoising.pretrained import load_once
from mixmatrix.tasks.common.transfers import sent


class ClassEmbedding(nn.Module):
    def __init__(self, classes: int, dim: int) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(classes + 1, dim))  # the last row stands for no class

    def forward(self, labels: Sequence[int], dropped: Tensor) -> Condition:
        rows = torch.as_tensor(labels, device=dropped.device).masked_fill(dropped, len(self.table) - 1)
        return Condition(vector=nn.functional.embedding(rows, self.table))


class CaptionBytes(nn.Module):
    """An embedding of a caption's bytes. It is learned with the model, so that nothing has to be downloaded."""

    def __init__(self, dim: int, length: int) -> None:
        super().__init__()
        self.table = nn.Embedding(256, dim)
        self.length = length

    def forward(self, captions: Sequence[str], dropped: Tensor) -> Condition:
        rows = [torch.tensor(list(caption.encode()[: self.length] or b" ")) for caption in captions]
        tokens = sent(nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1), dropped.device)
        positions = sinusoids(torch.arange(tokens.shape[1], device=tokens.device), self.table.embedding_dim)
        return Condition(text=self.table(tokens.clamp(min=0)) + positions, text_keep=(tokens >= 0) & ~dropped[:, None])


class EncodedCaptions(nn.Module):
    """A projection of a frozen text encoder's features. The encoder is not part of the model or its checkpoints."""

    def __init__(self, encoder: str, width: int, dim: int, length: int) -> None:
        super().__init__()
        self.encoder, self.length = encoder, length
        self.projection = xavier_linear(width, dim)

    def forward(self, captions: Sequence[str], dropped: Tensor) -> Condition:
        tokenizer, encoder = load_text_encoder(self.encoder, dropped.device)
        tokens = tokenizer(list(captions), padding=True, truncation=True, max_length=self.length, return_tensors="pt")
        tokens = {name: sent(values, dropped.device) for name, values in tokens.items()}
        with torch.no_grad(), torch.autocast(dropped.device.type, enabled=False):  # T5 overflows in float16
            features = encoder(**tokens).last_hidden_state
        return Condition(text=self.projection(features), text_keep=tokens["attention_mask"].bool() & ~dropped[:, None])


def caption_length(caption: str, encoder: str) -> int:
    """Return the number of tokens that this encoder makes of a caption."""
    if encoder == "bytes":
        return len(caption.encode())
    tokenizer, _ = load_text_encoder(encoder, torch.device("cpu"))
    return len(tokenizer(caption, verbose=False)["input_ids"])


@load_once
def load_text_encoder(name: str, device: torch.device) -> tuple[Any, Any]:
    """Return the tokenizer and the encoder that transformers has under this folder or id."""
    require("transformers", "encoding captions")
    from transformers import AutoModelForTextEncoding, AutoTokenizer

    source = os.path.expanduser(name)
    try:
        with torch.random.fork_rng(devices=[]):  # or the pass that loads it would draw other numbers
            encoder = AutoModelForTextEncoding.from_pretrained(source, trust_remote_code=False, dtype=torch.float32)
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False), encoder.to(device).eval()
    except Exception as error:
        raise UsageError(
            f"the text encoder {name!r} cannot be loaded ({one_line(error)[:300]}); set model.text_encoder to bytes, "
            "a folder, or an id on the Hugging Face Hub"
        ) from error
