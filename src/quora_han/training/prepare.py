"""Turns settings and a dataset into learners, and into the features that their jobs read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from quora_han.core.config import DataShape, resolve_member
from quora_han.core.errors import InputError, unused_name
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.presets import SIDE
from quora_han.core.settings import (
    ENCODER_VECTORS,
    MINILM,
    MULTILINGUAL,
    SIDE_MODEL,
    Member,
    Settings,
)
from quora_han.data.corpus import shape_of
from quora_han.data.dataset import EXTRA_ROW, TEST_ROW, Dataset
from quora_han.data.inputs import is_quora
from quora_han.data.language import is_foreign
from quora_han.data.side_columns import review_side_columns
from quora_han.data.text_rules import UNSPACED_SCRIPT, TextRules
from quora_han.data.vector_lookup import SAMPLED_WORDS_KEY, used_record
from quora_han.data.vector_sets import VectorSets
from quora_han.data.vector_store import VectorStore
from quora_han.models.catalog import learner_class
from quora_han.models.encoder_cache import TooSlowError, TrainingEncoder
from quora_han.models.encoder_sources import frozen_files, pinned_encoder
from quora_han.models.features import Texts, stored_sets
from quora_han.models.learner import Learner
from quora_han.models.sentence_encoder import EncoderChoice
from quora_han.training.jobs import Job, Labels, share_with_workers
from quora_han.training.records import Analysis

LISTED_UNKNOWN_WORDS = 40
# The log warns when more than these shares of the tokens are cut off, are whole clauses of a script
# without spaces, or have no vector.
WORRYING_CUT_SHARE = 0.05
WORRYING_UNSPACED_SHARE = 0.05
WORRYING_UNKNOWN_SHARE = 0.5
SMALL_TABLE_ROWS = 10_000  # Below this, a network over word vectors seldom beats `quick`.


@dataclass
class FrozenEncoders:
    """A run's frozen encoders, each of which is loaded on first use.

    They are kept apart from `Preparation`, since a reference cycle through its texts would hold
    the whole table in memory after the run.
    """

    cache: Path | None
    deadline: float  # On the `time.monotonic` clock.
    loaded: dict[EncoderChoice, TrainingEncoder] = field(default_factory=dict)

    def open(self, choice: EncoderChoice) -> TrainingEncoder:
        """The chosen encoder."""
        if choice not in self.loaded:
            files = frozen_files(choice)
            self.loaded[choice] = TrainingEncoder(choice, files, self.cache, self.deadline)
        return self.loaded[choice]


class Preparation:
    """All that a run works out once, before any job. Call `tokenise`, and then `make_jobs`."""

    def __init__(
        self,
        settings: Settings,
        dataset: Dataset,
        vector_sets: VectorSets,
        encoding_deadline: float = math.inf,
    ) -> None:
        self.settings = settings
        self.dataset = dataset
        self.vector_sets = vector_sets
        self.is_foreign = is_foreign(dataset.training_texts())
        self.advise()
        self.learners = make_learners(settings, dataset, vector_sets)
        self.members = [learner.member for learner in self.learners.values()]
        self.encoders = FrozenEncoders(vector_sets.encodings_cache, encoding_deadline)
        self.texts = Texts(dataset.rows, self.members, vector_sets.open, self.encoders.open)
        self.jobs: dict[str, Job] = {}  # Each member's first job, from which the rest are copied.
        self.vector_records: dict[str, Json] = {}
        self.analysis = Analysis(blank_rows=dataset.blank)
        if dataset.rows.side:
            self.analysis["side_columns"] = review_side_columns(dataset)

    def advise(self) -> None:
        """Name the settings that would suit these texts better than the chosen ones."""
        members = self.settings.named_members().values()
        encoded = [one for one in members if learner_class(one).needs_encoder(one)]
        has_network = any(learner_class(one).uses_vectors for one in members)
        if self.is_foreign and all(member.encoder == MINILM for member in encoded):
            choose = "" if encoded else "--preset quick "
            say = log.warning if encoded else log.info
            say(
                "the texts do not seem to be English, and the default encoder and GloVe know only "
                f"English. For other languages, pass {choose}--set encoder={MULTILINGUAL} after "
                "`make install EXTRAS=transformer`"
            )
        is_small = len(self.dataset.train_ids) < SMALL_TABLE_ROWS and not is_quora(self.settings)
        if is_small and has_network and not any(one.model == "frozen" for one in members):
            log.info("on so small a table, the preset quick is faster, and usually scores higher")

    def release_encoders(self) -> dict[str, Mapping[str, bytes]]:
        """Give back the encoders' memory. Returns the files of those in use, by their folders."""
        used = filter(None, (learner.frozen_encoder() for learner in self.learners.values()))
        files = {choice.folder: self.encoders.loaded[choice].files for choice in used}
        self.encoders.loaded.clear()
        return files

    def tokenise(self) -> None:
        """Build a corpus for each distinct set of text rules, and find the rows without words."""
        corpora = {rules: self.texts.corpus(rules) for rules in map(TextRules.of, self.members)}
        for rules, corpus in corpora.items():
            size = f"{len(corpus.tokens)} tokens, {len(corpus.vocabulary) - 1} distinct"
            limits = f"max_words={rules.max_words}, max_sentences={rules.max_sentences}"
            log.info(f"text: {size}; {corpus.cut_share():.2%} cut off by {limits}")
            if corpus.cut_share() > WORRYING_CUT_SHARE:
                log.warning("much of the text is cut off. Raise max_words and max_sentences")

        # Each training row's tokens and sentences, (rows, 2), as the first member reads it.
        first = next(iter(corpora.values()))
        lengths = np.diff([first.token_offsets(), first.document_offsets]).T
        by_row = lengths.reshape(len(self.dataset.rows), -1, 2).sum(axis=1)
        self.lengths = by_row[: len(self.dataset.train_ids)].astype(np.int32)

        is_blank = self.texts.blank_rows()
        folds = self.dataset.folds
        self.dataset.blank["train"] = np.flatnonzero(is_blank[folds >= 0]).tolist()
        self.dataset.blank["test"] = np.flatnonzero(is_blank[folds == TEST_ROW]).tolist()

    def make_jobs(self, scratch: Path) -> None:
        """Save the labels and each member's features in `scratch`, and make its first job."""
        dataset = self.dataset
        labels = Labels(dataset.targets, dataset.weights, dataset.folds, dataset.groups)
        share_with_workers(labels, scratch / "rows")
        features = self.make_features()
        for name, learner in self.learners.items():
            # Members that read the texts alike get the same object, which is saved only once.
            owner = next(other for other in features if features[other] is features[name])
            if owner == name:
                share_with_workers(features[name], scratch / f"features-{name}")
                if learner.uses_vectors:
                    self.check_coverage(learner.member)
            self.jobs[name] = Job(
                learner, f"features-{owner}", learner.member.seed, self.settings.tensorboard
            )
        self.record_vectors()
        self.texts.made.clear()  # From here on the features are mapped from disk.

    def make_features(self) -> dict[str, Any]:
        """Each member's features. One whose encoder is too slow is dropped, if others can go on."""
        features = {}
        for name, learner in list(self.learners.items()):
            try:
                features[name] = learner.prepare(self.texts)
            except TooSlowError as error:
                if len(self.learners) == 1 or any(member.teacher for member in self.members):
                    raise
                log.warning("%s is left out. %s", name, error)
                del self.learners[name]
                self.members.remove(learner.member)
        return features

    def record_vectors(self) -> None:
        """Note where each vector set was, and how to recognise it elsewhere."""
        used_rows: dict[str, list[np.ndarray]] = {}
        for learner in self.learners.values():
            if not learner.uses_vectors:
                continue
            member = learner.member
            words = self.texts.corpus(TextRules.of(member)).vocabulary
            for name in stored_sets(member):
                rows = self.texts.vector_set(name).rows(words, member.case_fallback, member.prose)
                used_rows.setdefault(name, []).append(rows)

        for name, rows_by_member in used_rows.items():
            source = self.vector_sets.open(name)
            vectors = self.texts.vector_set(name)
            sampled = vectors.sampled_words()
            self.vector_records[name] = {
                "path": str(source.path.resolve()),
                "member": getattr(source, "member", None),  # Of a zip. A store has none.
                SAMPLED_WORDS_KEY: sampled,
                "digest": vectors.digest(sampled),
                "used": used_record(vectors, np.hstack(rows_by_member)),
            }
            if isinstance(source, VectorStore) and source.origin:
                origin = {"path": str(source.origin.path), "member": source.origin.member}
                self.vector_records[name]["made_from"] = origin

    def check_coverage(self, member: Member) -> None:
        """Log how much of the text has no vector, and keep the first member's figures."""
        embedded = self.texts.embedded(member)
        corpus = embedded.corpus
        words = corpus.vocabulary
        sets = ", ".join(member.vectors)
        if not embedded.known[1:].any():  # Token 0 stands for an empty text, and is always known.
            raise InputError(f"No word has a vector in {sets}. Check them, or use --preset tfidf.")

        unknown_counts = np.bincount(corpus.tokens, minlength=len(words))
        unknown_counts[embedded.known] = 0
        unknown_share = float(unknown_counts.sum() / len(corpus.tokens))
        log.info("vectors (%s): %.2f%% of tokens have none", sets, 100 * unknown_share)
        clauses = [at for at in np.flatnonzero(unknown_counts) if UNSPACED_SCRIPT.search(words[at])]
        if unknown_counts[clauses].sum() > WORRYING_UNSPACED_SHARE * len(corpus.tokens):
            log.warning("a script without spaces has no vectors. Part its words, or use tfidf")
        elif unknown_share > WORRYING_UNKNOWN_SHARE:
            remedy = "Check the vector file and text_column"
            if self.is_foreign:
                remedy = "The texts do not seem to be English, so they need vectors of their own"
            log.warning("most tokens have no vector. %s", remedy)

        if "unknown_words" not in self.analysis:
            commonest = np.argsort(-unknown_counts, kind="stable")[:LISTED_UNKNOWN_WORDS]
            self.analysis["unknown_share"] = unknown_share
            self.analysis["cut_share"] = corpus.cut_share()
            self.analysis["unknown_words"] = [
                (words[at], int(unknown_counts[at])) for at in commonest if unknown_counts[at]
            ]


def with_vectors_at_hand(settings: Settings, vector_sets: VectorSets) -> Settings:
    """The settings, with the encoder's word vectors for any network that has no others.

    Quora's contest bars outside weights, so its own files go on asking for its own vectors.
    """

    def wants_any(member: Settings) -> bool:
        return "auto" in member.vectors and learner_class(member).uses_vectors

    members = settings.named_members().values()
    if vector_sets.sets or is_quora(settings) or not any(map(wants_any, members)):
        return settings
    log.info(
        "no word vectors are at hand, so they come from the encoder (vectors=encoder). "
        "`quora-han embed glove` fetches GloVe's"
    )

    def with_encoder(member: Settings) -> Settings:
        if "auto" not in member.vectors:
            return member
        return replace(member, vectors=(ENCODER_VECTORS,), vector_weights=())

    return replace(with_encoder(settings), members=tuple(map(with_encoder, settings.members)))


def with_side_member(settings: Settings) -> Settings:
    """The settings, with a member that reads the side columns if there are any, and only then."""
    members = settings.named_members()
    of_text = [member for member in members.values() if member.model != SIDE_MODEL]
    has_side_member = len(of_text) < len(members)
    if has_side_member == bool(settings.feature_columns):
        return settings
    if not of_text:
        raise InputError(f"model={SIDE_MODEL} reads side columns. Name them with --features.")
    if has_side_member:
        return replace(settings, members=tuple(of_text))
    first, *others = of_text
    side = replace(first, name=unused_name("side", set(members)), **SIDE)
    # It takes seconds, so it comes early: a time budget cuts from the end.
    return replace(settings, members=(first, side, *others))


def make_learners(
    settings: Settings, dataset: Dataset, vector_sets: VectorSets
) -> dict[str, Learner[Any]]:
    """Each member's learner, with every `auto` filled in to suit the data."""
    # The rows that fold 0 trains on. The other folds have about as many.
    fold_rows = int(np.count_nonzero((dataset.folds > 0) | (dataset.folds == EXTRA_ROW)))
    training_texts = dataset.training_texts()

    @cache
    def shape_under(rules: TextRules) -> DataShape:
        return shape_of(training_texts, rules, fold_rows, dataset.task.competing_outputs)

    learners = {}
    for name, asked in settings.named_members().items():
        kind = learner_class(asked)
        vector_weights = vector_sets.weights_for(asked) if kind.uses_vectors else {}
        member = resolve_member(name, asked, shape_under(TextRules.of(asked)), vector_weights)
        if ENCODER_VECTORS in vector_weights.keys() - vector_sets.sets.keys():
            member = replace(
                member, encoder_revision=pinned_encoder(EncoderChoice.of(member)).revision
            )
        learners[name] = kind(member, dataset.task, dataset.rows.texts_per_row).resolved(asked)
    return learners
