"""Someone else's model, of which a blend has only the predictions."""

from typing import Any, NoReturn

from quora_han.base.errors import InputError
from quora_han.learners.learner import Learner


class OutsideLearner(Learner[None]):
    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            f"The member {self.member.name} is only a table of predictions, so it can neither "
            "train nor score new texts. Use the blend's submission.csv, or leave that member out."
        )

    settled = prepare = steps = fit = load = refuse
