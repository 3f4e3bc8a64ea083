"""A preparation that also records every vector that it used. A kernel saves itself the time."""

from pathlib import Path

import numpy as np

from quora_han.text.rules import TextRules
from quora_han.training.prepare import Preparation
from quora_han.vectors.used import used_record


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
