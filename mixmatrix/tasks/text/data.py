"""Text from any supported source, as windows of tokens."""

from mixmatrix.errors import UsageError
from mixmatrix.tasks.batches import Samples
from mixmatrix.tasks.data import DataInfo, TaskData, held_out_count, scored_whole
from mixmatrix.tasks.reading.cache import digest, file_digest
from mixmatrix.tasks.reading.sources import files_under, locate
from mixmatrix.tasks.reading.weights import fetch
from mixmatrix.tasks.text import shards
from mixmatrix.tasks.text.documents import Corpus, open_corpus
from mixmatrix.tasks.text.pretrained import check_gpt2
from mixmatrix.tasks.text.questions import read_questions
from mixmatrix.tasks.text.sample import help_topics, play_with_names
from mixmatrix.tasks.text.settings import TextSettings
from mixmatrix.tasks.text.tokenise import tokenise
from mixmatrix.tasks.text.tokenizer import load_tokenizer
from mixmatrix.tasks.text.tokens import Windows

SAMPLES = {1: ("Python's help topics", help_topics), 2: ("a play with recurring names", play_with_names)}


class TextData(TaskData):
    @classmethod
    def describe(cls, settings: TextSettings) -> DataInfo:
        data = settings.data
        source = locate(data, *SAMPLES[settings.data.sample_version])
        if source.path and (files := files_under(source.path, shards.SUFFIXES)):
            tokenizer = load_tokenizer(data.tokenizer)
            corpus = shards.read_shards(source.path, files, tokenizer, data)
        else:
            documents = open_corpus(source, data)
            if source.is_scored_whole:
                notes = list(documents.notes)
                documents = Corpus(scored_whole(documents.splits, notes), (documents.stamp, "whole"), tuple(notes))
            tokenizer = load_tokenizer(data.tokenizer)
            corpus = tokenise(documents, tokenizer, data)
        for split, size in corpus.scored_bytes.items():
            if not size:
                raise UsageError(f"{source.name} is too small: its {split} split has no text")
        places = [data.zero_shot] if isinstance(data.zero_shot, str) else data.zero_shot
        questions = read_questions(places, data.encoding)
        fingerprint, notes = digest(corpus.fingerprint, questions) if questions else corpus.fingerprint, corpus.notes
        if start := settings.model.pretrained:
            check_gpt2(start, settings.model, tokenizer.size)
            fingerprint, notes = (
                f"{fingerprint}-{file_digest(fetch(start))[:16]}",
                [*notes, f"the model starts from {start}"],
            )
        return DataInfo(
            name=source.name,
            fingerprint=fingerprint,
            splits={
                split: Windows(parts, settings.model.context, corpus.scored_bytes.get(split, 0))
                for split, parts in corpus.splits.items()
            },
            facts={"vocabulary": tokenizer.size},
            notes=notes,
            sample=source.sample,
            extras=questions,
        )

    @classmethod
    def hold_out(cls, train: Samples) -> tuple[Samples, Samples]:
        """The last windows. Their bytes are not known, so they are scored in bits a token."""
        assert isinstance(train, Windows)
        cut = (len(train) - held_out_count(len(train))) * train.context
        held_out = train.between(cut, train.starts[-1])
        return train.between(0, cut + 1), Windows(held_out.shards, train.context, held_out.starts[-1] - 1)
