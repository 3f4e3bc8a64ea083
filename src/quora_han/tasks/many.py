"""What the tasks with an output for each class or label share."""

import numpy as np

from quora_han.tasks.task import Task


def class_names(task: Task, decided: np.ndarray, mark: str = "|") -> list[str]:
    names = np.array(task.classes, object)
    return [mark.join(names[row]) for row in task.by_class(decided).astype(bool)]


class ManyOutputs(Task):
    def by_class(self, values: np.ndarray) -> np.ndarray:
        return values

    def columns(self, stem: str) -> list[str]:
        return [f"{stem}:{name}" for name in self.classes]

    def predictions(self, decided: np.ndarray) -> np.ndarray:
        return np.array(class_names(self, decided), object)

    def first_logits(self, targets: np.ndarray) -> np.ndarray:
        """The base rates, which would take a network many steps to find."""
        return self.logits((targets.sum(axis=0, keepdims=True) + 1) / (len(targets) + 2))[0]

    def stress(self, targets: np.ndarray) -> np.ndarray:
        """A metric that is a mean over the classes cares as much for a rare one."""
        if self.metric not in ("macro_f1", "auc"):
            return np.ones(1)
        rarity = 1 / (targets.sum(axis=0) + 10)
        stress = (targets @ rarity)[:, None] if self.exclusive else rarity
        return stress / stress.mean()
