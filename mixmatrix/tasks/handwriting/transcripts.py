"""Transcripts as text, as words, and as CTC's classes."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mixmatrix.tasks.common.transfers import sent

BLANK = 0
# The marks that HTR-VT counts as words.
_PUNCTUATION = re.compile("[" + re.escape("[]{}/\\()\"'&+*=<>?.;:,!-—_€#%°") + "]")


def normalise(text: str) -> str:
    """Compose accents, and leave single spaces between words."""
    return " ".join(unicodedata.normalize("NFC", text.replace("\ufeff", "")).split())


def separate_punctuation(text: str) -> str:
    """Put spaces around punctuation marks, so that the word error rate counts each as a word."""
    return _PUNCTUATION.sub(r" \g<0> ", text)


def frames_needed(text: str) -> int:
    """Return the fewest frames that can spell a text. CTC needs a blank between two of the same character."""
    return len(text) + sum(first == second for first, second in itertools.pairwise(text))


class Alphabet:
    """Characters numbered from 1, after the blank."""

    def __init__(self, characters: Iterable[str]) -> None:
        self.characters = ["", *characters]
        self.numbers = {character: number for number, character in enumerate(self.characters)}

    def __len__(self) -> int:
        return len(self.characters)

    def ctc_loss(self, logits: Tensor, frames: Tensor, texts: Sequence[str]) -> Tensor:
        """Return each line's summed loss [B]. Unknown characters are skipped, and a text that does not fit gives 0."""
        targets = [[self.numbers[character] for character in text if character in self.numbers] for text in texts]
        joined = sent(torch.tensor(list(itertools.chain(*targets)), dtype=torch.long), logits.device)
        lengths = torch.tensor([len(target) for target in targets])
        log_probs = logits.log_softmax(2).transpose(0, 1)
        return F.ctc_loss(log_probs, joined, frames, lengths, BLANK, reduction="none", zero_infinity=True)

    def decode(self, logits: Tensor, frames: Tensor) -> list[str]:
        """Decode greedily: take the likeliest class of each frame, merge repeats, and then remove blanks."""
        return [
            "".join(self.characters[number] for number, _ in itertools.groupby(best[:count]))
            for best, count in zip(logits.argmax(2).tolist(), frames.tolist(), strict=True)
        ]
