"""A remedy for bias: harmless texts that name a group count for more in training."""

from itertools import chain

from quora_han.base.logs import log
from quora_han.tables.dataset import Dataset
from quora_han.text.identities import IDENTITY_TERMS, naming_rows


def with_identity_weight(rows: Dataset, weight: float) -> Dataset:
    terms = {"any": list(chain(*IDENTITY_TERMS.values()))}
    named = naming_rows(rows.texts[: len(rows.weights)], terms)["any"]
    negative = named[~rows.targets[named].any(axis=1)]
    rows.weights[negative] *= weight
    say = log.info if len(negative) else log.warning
    say("identity_weight: %d negative rows name a group, and weigh %g", len(negative), weight)
    return rows
