"""What Kaggle says of a competition, as `kaggle download` records it beside the files."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from quora_han.core.errors import InputError
from quora_han.core.files import Json, read_versioned_json, write_json
from quora_han.core.logs import log
from quora_han.core.settings import Settings

CONTEST_FILE = ".competition.json"
CONTEST_VERSION = 1

# Kaggle's names for each of our metrics, in lower case and with letters and digits alone. With
# several targets ours is the mean of their scores, which Kaggle calls "mean columnwise", or "MC".
KAGGLE_METRICS = {
    "f1": r"f1(score)?",
    "macro_f1": r"macrof1?(score)?|f1?(score)?macro",
    "accuracy": r"(categorization)?accuracy(score)?",
    "auc": r"(roc)?auc(score)?|areaunder(receiveroperatingcharacteristic|(the)?roc)curve",
    "log_loss": r"(multiclass)?logloss|multiclassloss",
    "rmse": r"r?mse|(root)?meansquarederror",
    "mae": r"mae|meanabsoluteerror",
    "pearson": r"pearson(correlation(coefficient)?)?",
    "spearman": r"spearmans?r?(rankcorrelation(coefficient)?)?",
    "qwk": r"qwk|quadraticweightedkappa",
}


@dataclass(frozen=True)
class ContestRules:
    """How a competition is scored and entered. The defaults are those of an unknown one."""

    evaluation_metric: str = ""  # In Kaggle's words.
    is_kernels_only: bool = False

    @classmethod
    def of_folder(cls, source: Path) -> Self:
        """The rules that are recorded for an input folder. A lone table has none."""
        path = source / CONTEST_FILE
        if not path.is_file():
            return cls()
        stored = read_versioned_json(path, CONTEST_VERSION)
        try:
            return cls(str(stored["evaluation_metric"]), bool(stored["is_kernels_only"]))
        except KeyError as error:
            raise InputError(f"{path}: it lacks {error}. Delete it, and pass --metric.") from None

    def save(self, folder: Path) -> None:
        """Record the rules in an input folder."""
        write_json(folder / CONTEST_FILE, {"format_version": CONTEST_VERSION, **asdict(self)})

    def defaults(self) -> Json:
        """The settings that follow from the rules: the metric, if it is one of ours."""
        name = re.sub(r"[^a-z0-9]", "", self.evaluation_metric.lower())
        for metric, pattern in KAGGLE_METRICS.items():
            if re.fullmatch(f"(meancolumnwise|mc)?({pattern})", name):
                return {"metric": metric}
        return {}

    def changes_to(self, settings: Settings) -> Json:
        """The `defaults` where the settings leave the metric open. The log says what scores."""
        scored_by = f"the contest is scored by {self.evaluation_metric}"
        metric = self.defaults().get("metric")
        if metric and settings.metric in ("auto", metric):
            log.info("%s, which is metric=%s", scored_by, metric)
            return self.defaults()
        if metric:
            log.warning("%s, which is %s, but metric=%s", scored_by, metric, settings.metric)
        elif self.evaluation_metric and settings.metric == "auto":
            log.warning(
                "%s, which is none of our metrics. Name the nearest with --metric", scored_by
            )
        return {}
