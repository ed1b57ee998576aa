"""A run for each kind of data, on input that no default was tuned on; `custom` is the example."""

from benchmarks.measure import ROOT
from benchmarks.runs import data_file

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"


def kinds() -> dict[str, list[str]]:
    """The overrides of each."""
    treebank, wiki = data_file("ptb/ptb.test.txt"), data_file("wikitext-2/test.txt")
    multi30k, mrpc = data_file("multi30k/val.en.gz").parent, data_file("glue/MRPC/train.tsv")
    qnli = [f"data.path={data_file('glue/QNLI/dev.tsv')}", "data.text=question"]
    qnli += ["data.text_pair=sentence"]
    return {
        "lm_window": [f"data.path={treebank}"],
        "lm_stream": ["data=lm_stream", f"data.path={wiki}"],
        "mix": [
            "experiment=mix",
            f"data.sources.book.path={treebank}",
            f"data.sources.news.path={wiki}",
        ],
        "seq2seq": ["data=seq2seq", f"data.path={multi30k}", "data.source=en", "data.target=de"],
        "classify": ["data=classify", *qnli, "data.label=label"],
        "glue": [
            *("data=glue", "data.task=mrpc", f"data.path={mrpc.parent}"),
            *("model=pretrained", f"model.name={BERT_TINY}"),
        ],
        "pairs": ["data=pairs", *qnli, "data.where=label=entailment"],
        "custom": [
            *("experiment=next_item", f"data.path={data_file('interactions/s3rec/Beauty.txt')}"),
            f"--config-dir={ROOT}/examples/next_item",
        ],
    }
