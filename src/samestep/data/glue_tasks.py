"""The GLUE tasks, as the official download and the hub's `nyu-mll/glue` lay them out."""

from dataclasses import dataclass

from samestep.data.tables import Column


@dataclass(frozen=True)
class GlueTask:
    folder: str  # in the official download; also the name of its file in a submission
    texts: tuple[Column, ...]  # the columns there
    label: Column
    classes: tuple[str, ...] | None  # in the hub's order; None for a score
    metrics: tuple[str, ...]  # the official ones; the first chooses checkpoints
    hub_texts: tuple[str, ...]
    numbered: bool = True  # whether official files give a class by its number, not its name

    def spelling(self, prediction: str | float) -> str:
        """As a submission has it."""
        if self.classes is None:
            return f"{min(max(float(prediction), 0), 5):.3f}"
        return str(self.classes.index(str(prediction)) if self.numbered else prediction)


_ONE, _TWO = ("sentence",), ("sentence1", "sentence2")
_QUESTIONS, _ANSWER = ("question1", "question2"), ("question", "sentence")
_ACCURACY, _F1 = ("accuracy",), ("f1", "accuracy")
_ENTAILS = ("entailment", "not_entailment")
_THREE_WAYS = ("entailment", "neutral", "contradiction")
TASKS = {
    "cola": GlueTask("CoLA", (3,), 1, ("unacceptable", "acceptable"), ("matthews",), _ONE),
    "sst2": GlueTask("SST-2", _ONE, "label", ("negative", "positive"), _ACCURACY, _ONE),
    "mrpc": GlueTask(
        "MRPC", ("#1 String", "#2 String"), "Quality", ("not_equivalent", "equivalent"), _F1, _TWO
    ),
    "stsb": GlueTask("STS-B", _TWO, "score", None, ("spearman", "pearson"), _TWO),
    "qqp": GlueTask(
        "QQP", _QUESTIONS, "is_duplicate", ("not_duplicate", "duplicate"), _F1, _QUESTIONS
    ),
    "mnli": GlueTask(
        "MNLI", _TWO, "gold_label", _THREE_WAYS, _ACCURACY, ("premise", "hypothesis"), False
    ),
    "qnli": GlueTask("QNLI", _ANSWER, "label", _ENTAILS, _ACCURACY, _ANSWER, False),
    "rte": GlueTask("RTE", _TWO, "label", _ENTAILS, _ACCURACY, _TWO, False),
    "wnli": GlueTask("WNLI", _TWO, "label", _ENTAILS[::-1], _ACCURACY, _TWO),
}


def file_names(task: str) -> dict[str, tuple[str, str]]:
    """For each split, what its file is called officially, and how the hub's files begin."""
    names = {"train": ("train", "train")}
    kinds = {"": "_matched", "_mismatched": "_mismatched"} if task == "mnli" else {"": ""}
    for split, official, hub in (("valid", "dev", "validation"), ("test", "test", "test")):
        names |= {split + ours: (official + kind, hub + kind) for ours, kind in kinds.items()}
    return names


def submission_names(task: str) -> dict[str, str]:
    """The files that a task gives to a submission, by split."""
    if task == "mnli":
        return {"test": "MNLI-m.tsv", "test_mismatched": "MNLI-mm.tsv", "ax": "AX.tsv"}
    return {"test": f"{TASKS[task].folder}.tsv"}
