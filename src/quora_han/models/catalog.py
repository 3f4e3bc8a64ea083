"""The learner that each value of the setting `model` chooses."""

from typing import Any, NoReturn

from quora_han.core.errors import InputError
from quora_han.core.settings import ADDED_PARTS, SIDE_MODEL, MemberSettings, add_choice
from quora_han.models.bayes import BayesLearner
from quora_han.models.frozen import FrozenLearner
from quora_han.models.learner import Learner
from quora_han.models.linear import LinearLearner
from quora_han.models.neural.learner import FlatLearner, HanLearner, PluginNetworkLearner
from quora_han.models.table import TableLearner
from quora_han.models.transformer import TransformerLearner


class OutsideLearner(Learner[None]):
    """Someone else's model, of which a blend holds only the predictions."""

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        """Stands in for every method that would need the model itself."""
        raise InputError(
            f"The member {self.member.name} is only a table of predictions, so it can neither "
            "train nor score new texts. Use the blend's submission.csv, or leave that member out."
        )

    resolved = prepare = steps = fit = load = check_exportable = refuse


LEARNERS: dict[str, type[Learner[Any]]] = {
    "han": HanLearner,
    "flat": FlatLearner,
    "linear": LinearLearner,
    "bayes": BayesLearner,
    "frozen": FrozenLearner,
    "transformer": TransformerLearner,
    SIDE_MODEL: TableLearner,
    "outside": OutsideLearner,
}


def add_learner(name: str, kind: type[Learner[Any]]) -> None:
    """Let `model=NAME` choose a learner that is defined outside this package."""
    LEARNERS[name] = kind
    add_choice("model", name)


def learner_class(member: MemberSettings) -> type[Learner[Any]]:
    """The learner that a member's `model` names."""
    if member.model in ADDED_PARTS["model"]:
        return PluginNetworkLearner
    return LEARNERS[member.model]
