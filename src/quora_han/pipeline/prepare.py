"""Turns rows into what jobs read: a corpus and its vectors, for each way that members differ."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from quora_han.base.logs import log
from quora_han.config.presets import scaled_to
from quora_han.config.settings import Settings
from quora_han.data.corpus import Corpus, build_corpus
from quora_han.data.text import TextRules
from quora_han.pipeline.inputs import Inputs
from quora_han.training.job import EXTRA_ROW, Job, JobData
from quora_han.vectors.files import VectorFile
from quora_han.vectors.lookup import (
    VectorRecipe,
    VectorSource,
    WordVectors,
    spellings,
    vocabulary_vectors,
)

LISTED_UNKNOWN_WORDS = 40


@dataclass
class Prepared:
    templates: dict[str, Job] = field(default_factory=dict)  # By member.
    vector_records: dict[str, dict[str, Any]] = field(default_factory=dict)  # By vector set.
    coverage: dict[str, Any] = field(default_factory=dict)  # Of the first member with vectors.


def tokenise(texts: list[str], members: dict[str, Settings]) -> dict[TextRules, Corpus]:
    corpora = {}
    for rules in dict.fromkeys(map(TextRules.of, members.values())):
        corpus = corpora[rules] = build_corpus(texts, rules)
        log.info(
            "text: %d tokens, %d distinct; %.2f%% cut off by max_words and max_sentences",
            len(corpus.tokens),
            len(corpus.vocabulary) - 1,
            100 * cut_share(corpus),
        )
    return corpora


def cut_share(corpus: Corpus) -> float:
    return corpus.cut_tokens / (len(corpus.tokens) + corpus.cut_tokens)


def prepare_jobs(
    inputs: Inputs,
    members: dict[str, Settings],
    corpora: dict[TextRules, Corpus],
    sources: dict[str, VectorSource],
    scratch: Path,
) -> Prepared:
    """Look up the vectors, write the jobs' data under `scratch`, and describe each member's job."""
    words = (word for corpus in corpora.values() for word in corpus.vocabulary)
    tokens = spellings(words, any(member.case_fallback for member in members.values()))
    sets = {name: WordVectors(source, tokens) for name, source in sources.items()}
    prepared = Prepared(vector_records={n: vector_record(sources[n], sets[n]) for n in sets})

    rows = np.count_nonzero((inputs.folds > 0) | (inputs.folds == EXTRA_ROW))
    folders: dict[tuple[TextRules, VectorRecipe | None], str] = {}
    for name, member in members.items():
        rules = TextRules.of(member)
        recipe = None if member.model == "linear" else VectorRecipe.of(member)
        if (rules, recipe) not in folders:
            corpus, vectors = corpora[rules], np.zeros((1, 1), np.float32)
            if recipe:
                vectors, known = vocabulary_vectors(corpus.vocabulary, recipe, sets)
                coverage = measure_coverage(corpus, known, recipe)
                prepared.coverage = prepared.coverage or coverage
            folder = folders[rules, recipe] = f"data-{len(folders)}"
            JobData(corpus, vectors, inputs.labels, inputs.folds).save(scratch / folder)
        settings = scaled_to(member, int(rows))
        prepared.templates[name] = Job(settings, folders[rules, recipe], member.seed, fold=0)
    return prepared


def vector_record(source: VectorSource, vectors: WordVectors) -> dict[str, Any]:
    """Where a vector set was, and how to recognise it elsewhere."""
    witnesses = vectors.witnesses()
    return {
        "path": str(source.path.resolve()),
        "member": source.member if isinstance(source, VectorFile) else None,
        "witnesses": witnesses,
        "digest": vectors.digest(witnesses),
    }


def measure_coverage(corpus: Corpus, known: np.ndarray, recipe: VectorRecipe) -> dict[str, Any]:
    unknown = np.bincount(corpus.tokens, minlength=len(known)) * ~known
    share = float(unknown.sum() / len(corpus.tokens))
    log.info("vectors (%s): %.2f%% of tokens have none", ", ".join(recipe.names), 100 * share)
    if share > 0.5:
        log.warning("most tokens have no vector. Check the vector file and the text_column setting")
    commonest = np.argsort(-unknown, kind="stable")[:LISTED_UNKNOWN_WORDS]
    return {
        "unknown_share": share,
        "cut_share": cut_share(corpus),
        "unknown_words": [[corpus.vocabulary[i], int(unknown[i])] for i in commonest if unknown[i]],
    }
