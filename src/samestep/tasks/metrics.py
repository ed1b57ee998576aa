"""Classification and regression metrics, from scikit-learn and SciPy."""

import math
import warnings

import numpy as np
lazy from scipy import stats
lazy from sklearn import metrics

from samestep import process


def compute_metric(
    name: str, labels: np.ndarray, predictions: np.ndarray, positive_class: int | None = None
) -> float:
    """Return one metric. F1 is macro-averaged unless there is a `positive_class`.

    A correlation with a constant is 0.
    """
    if not np.isfinite(predictions).all():
        return math.nan
    with process.importing(), warnings.catch_warnings(action="ignore"):  # About empty classes.
        if name in ("pearson", "spearman"):
            correlation = stats.pearsonr if name == "pearson" else stats.spearmanr
            varies = np.ptp(labels) and np.ptp(predictions)
            return float(correlation(labels, predictions).statistic) if varies else 0.0
        if name == "f1":
            classes = None if positive_class is None else [positive_class]
            return float(metrics.f1_score(labels, predictions, labels=classes, average="macro"))
        functions = {
            "accuracy": metrics.accuracy_score,
            "matthews": metrics.matthews_corrcoef,
            "rmse": metrics.root_mean_squared_error,
        }
        return float(functions[name](labels, predictions))
