"""Answer multiple-choice questions by the likelihood of each choice."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from mixmatrix.tasks.text.model import GPT
from mixmatrix.tasks.text.questions import Question
from mixmatrix.tasks.text.tokenizer import Tokenizer

TOKENS_AT_ONCE = 2048


def accuracies(questions: Sequence[Question], likelihoods: np.ndarray) -> dict[str, float]:
    """`acc` takes the likeliest choice, and `acc_norm` first divides by its length in characters."""
    ends = np.cumsum([len(question.pairs) for question in questions])
    characters = np.array([max(len(text), 1) for question in questions for _, text in question.pairs])
    merits = {"acc": likelihoods} | ({"acc_norm": likelihoods / characters} if questions[0].normalised else {})
    answers = [question.answer for question in questions]
    return {
        name: float(np.mean(np.equal([each.argmax() for each in np.split(merit, ends[:-1])], answers)))
        for name, merit in merits.items()
    }


@torch.no_grad()
def log_likelihoods(model: GPT, tokenizer: Tokenizer, questions: Sequence[Question]) -> np.ndarray:
    """Of every choice in turn. A context that does not fit is cut on the left, and a choice is scored in parts."""
    pairs = [pair for question in questions for pair in question.pairs]
    wholes = tokenizer.encode([f"{context} {text}" for context, text in pairs])
    contexts = tokenizer.encode([context.rstrip() for context, _ in pairs])

    by_length = defaultdict(list)  # so that nothing is padded
    for index, (whole, context) in enumerate(zip(wholes, contexts, strict=True)):
        opening = context.tolist() or [tokenizer.end_of_text]
        tokens, start = opening + whole[len(context) :].tolist(), len(opening)
        stride = model.context if len(tokens) - start <= model.context else max(model.context // 2, 1)
        for first in range(start, len(tokens), stride):
            window = tokens[: first + stride][-model.context - 1 :]
            by_length[len(window)].append((index, window, min(stride, len(tokens) - first)))

    totals, device = np.zeros(len(pairs)), model.embedding.device
    for length, parts in by_length.items():
        for start in range(0, len(parts), rows := max(TOKENS_AT_ONCE // length, 1)):
            indices, windows, counts = zip(*parts[start : start + rows], strict=True)
            batch = torch.tensor(windows, device=device)
            scored = torch.arange(length - 1, 0, -1, device=device) <= torch.tensor(counts, device=device)[:, None]
            nats = F.cross_entropy(model(batch[:, :-1], scored).float(), batch[:, 1:][scored], reduction="none")
            np.subtract.at(totals, np.repeat(indices, counts), nats.cpu().numpy())
    return totals
