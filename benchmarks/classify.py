"""`data=classify` with only its files named, against TF-IDF with logistic regression."""

import tempfile
from pathlib import Path

from benchmarks import runs, tables
from benchmarks.runs import verdict

TABLES = [tables.reviews, tables.publications, tables.articles, tables.speakers, tables.doctors]
WITHIN = 0.01  # of accuracy


def tf_idf(splits: dict[str, tables.Rows], scored: str) -> tuple[float, float]:
    """The accuracy with scikit-learn's defaults, and with what is best on the validation rows."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    columns = {name: list(zip(*rows, strict=True)) for name, rows in splits.items()}
    solver = {"solver": "saga", "max_iter": 200, "random_state": 0}  # L-BFGS crawls on many classes
    models = [
        make_pipeline(TfidfVectorizer(ngram_range=(1, words)), LogisticRegression(C=c, **solver))
        for words in (1, 2)
        for c in (1, 10, 100)
    ]
    for model in models:
        model.fit(*columns["train"])
    best = max(models, key=lambda model: model.score(*columns["valid"]))
    return models[0].score(*columns[scored]), best.score(*columns[scored])


def main() -> None:
    for table in TABLES:
        splits = table()
        with tempfile.TemporaryDirectory() as folder:
            tables.save(splits, Path(folder))
            result = runs.samestep(Path(folder), "data=classify")
        ours, (plain, tuned) = result.summary["test"]["accuracy"], tf_idf(splits, "test")
        classes = len({label for _, label in splits["train"]})
        print(
            f"  {table.__name__:<13} {len(splits['train']):6,} rows {classes:4} classes  samestep "
            f"{ours:.3f}  TF-IDF {plain:.3f}, tuned {tuned:.3f}  "
            f"{verdict(ours >= tuned - WITHIN)}",
        )
