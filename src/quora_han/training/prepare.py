"""Turns settings and a dataset into learners, and the features that their jobs read.

A preparation that also records every vector that it used. A kernel saves itself the time.
"""

from functools import cache
from pathlib import Path

import numpy as np

from quora_han.core.config import resolve_member
from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.settings import Member, Settings
from quora_han.data.corpus import shape_of
from quora_han.data.dataset import EXTRA_ROW, TEST_ROW, Dataset
from quora_han.data.text_rules import UNSPACED_SCRIPT, TextRules
from quora_han.data.vector_lookup import SAMPLED_WORDS_KEY, VectorRecipe, used_record
from quora_han.data.vector_sets import VectorSets
from quora_han.models.catalog import learner_class
from quora_han.models.features import Texts
from quora_han.models.learner import Learner
from quora_han.training.jobs import Job, share_with_workers

LISTED_UNKNOWN_WORDS, WORRYING_CUT = 40, 0.05


class Preparation:
    def __init__(self, settings: Settings, dataset: Dataset, vector_sets: VectorSets) -> None:
        self.dataset, self.vector_sets, self.events = dataset, vector_sets, settings.tensorboard
        self.learners: dict[str, Learner] = {}
        rows = int(np.count_nonzero((dataset.folds > 0) | (dataset.folds == EXTRA_ROW)))
        train, outputs = dataset.texts[: len(dataset.train_ids)], dataset.task.outputs
        shape = cache(lambda rules: shape_of(train, rules, rows, outputs))
        for name, asked in settings.named_members().items():
            kind = learner_class(asked)
            vectors = vector_sets.weights_for(asked) if kind.uses_vectors else {}
            member = resolve_member(name, asked, shape(TextRules.of(asked)), vectors)
            self.learners[name] = kind(member, dataset.task).resolved(asked)
        self.members = [learner.member for learner in self.learners.values()]
        self.texts = Texts(dataset.texts, self.members, vector_sets.open)
        self.jobs: dict[str, Job] = {}  # Each member's first.
        self.vector_records: dict[str, Json] = {}
        self.analysis: Json = {"blank_rows": dataset.blank}

    def tokenise(self) -> None:
        corpora = {rules: self.texts.corpus(rules) for rules in map(TextRules.of, self.members)}
        for rules, corpus in corpora.items():
            size = f"{len(corpus.tokens)} tokens, {len(corpus.vocabulary) - 1} distinct"
            limits = f"max_words={rules.max_words}, max_sentences={rules.max_sentences}"
            log.info(f"text: {size}; {corpus.cut_share():.2%} cut off by {limits}")
            if corpus.cut_share() > WORRYING_CUT:
                log.warning("much of the text is cut off. Raise max_words and max_sentences")
        first = next(iter(corpora.values()))
        offsets = [first.token_offsets(), first.document_offsets]
        self.lengths = np.diff(offsets).T[: len(self.dataset.train_ids)].astype(np.int32)
        blank, folds = self.texts.wordless(), self.dataset.folds
        for part, rows in {"train": folds >= 0, "test": folds == TEST_ROW}.items():
            self.dataset.blank[part] = np.flatnonzero(blank[rows]).tolist()

    def make_jobs(self, scratch: Path) -> None:
        rows = self.dataset
        share_with_workers((rows.targets, rows.weights, rows.folds), scratch / "rows")
        prepared = {name: learner.prepare(self.texts) for name, learner in self.learners.items()}
        for name, learner in self.learners.items():
            first = next(other for other in prepared if prepared[other] is prepared[name])
            self.jobs[name] = Job(learner, f"features-{first}", learner.member.seed, self.events)
            if first == name:
                share_with_workers(prepared[name], scratch / f"features-{name}")
                if learner.uses_vectors:
                    self.record_vectors(learner.member)
        self.texts.made.clear()

    def record_vectors(self, member: Member) -> None:
        """Where each set was, how to recognise it elsewhere, and what it does not know."""
        for name in member.vectors:
            source, vectors = self.vector_sets.open(name), self.texts.vector_set(name)
            place = {"path": str(source.path.resolve()), "member": getattr(source, "member", None)}
            place[SAMPLED_WORDS_KEY] = words = vectors.sampled_words()
            self.vector_records[name] = place | {"digest": vectors.digest(words)}
        embedded = self.texts.embedded(TextRules.of(member), VectorRecipe.of(member))
        corpus, known, sets = embedded.corpus, embedded.known, ", ".join(member.vectors)
        if not known[1:].any():
            raise InputError(f"No word has a vector in {sets}. Check them, or use --preset tfidf.")
        unknown = np.bincount(corpus.tokens, minlength=len(known)) * ~known
        share, words = float(unknown.sum() / len(corpus.tokens)), corpus.vocabulary
        log.info("vectors (%s): %.2f%% of tokens have none", sets, 100 * share)
        clauses = (i for i in np.flatnonzero(unknown) if UNSPACED_SCRIPT.search(words[i]))
        if unknown[list(clauses)].sum() > 0.05 * len(corpus.tokens):
            log.warning("a script without spaces has no vectors. Part its words, or use tfidf")
        elif share > 0.5:
            log.warning("most tokens have no vector. Check the vector file and text_column")
        commonest = np.argsort(-unknown, kind="stable")[:LISTED_UNKNOWN_WORDS]
        listed = [[words[i], int(unknown[i])] for i in commonest if unknown[i]]
        coverage = {"unknown_share": share, "cut_share": corpus.cut_share()}
        self.analysis = coverage | {"unknown_words": listed} | self.analysis  # The first member's.


class RecordedPreparation(Preparation):
    def make_jobs(self, scratch: Path) -> None:
        rows: dict[str, list[np.ndarray]] = {}
        for member in (own.member for own in self.learners.values() if own.uses_vectors):
            words = self.texts.corpus(TextRules.of(member)).vocabulary
            for name in member.vectors:
                found = self.texts.vector_set(name).rows(words, member.case_fallback, member.prose)
                rows.setdefault(name, []).append(found)
        used = {n: used_record(self.texts.vector_set(n), np.hstack(rows[n])) for n in rows}
        super().make_jobs(scratch)
        for name, record in self.vector_records.items():
            record["used"] = used[name]
