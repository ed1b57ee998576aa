"""Pretrained architectures with random weights, for timing without a download."""

from pathlib import Path
from typing import Any

lazy import transformers as hf

from benchmarks import runs

# The fields in which each published config.json differs from the defaults of its config class.
CONFIGS: dict[str, dict[str, Any]] = {
    "BERT-base": {"model_type": "bert"},
    "ELECTRA-small": {"model_type": "electra"},
}


def save_random_model(name: str, output_directory: Path) -> Path:
    """Save the model with a WordPiece tokenizer that is trained on SST-2."""
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    lines = runs.data_file("glue/SST-2/train.tsv").read_text(encoding="utf-8").splitlines()[1:]
    texts = [line.partition("\t")[0] for line in lines]
    # At this size a sentence has about as many tokens as under BERT's own vocabulary.
    tokenizer = hf.BertTokenizer().train_new_from_iterator(texts, 12_000, show_progress=False)
    tokenizer.save_pretrained(output_directory)
    config = hf.AutoConfig.for_model(**CONFIGS[name], pad_token_id=tokenizer.pad_token_id)
    hf.AutoModel.from_config(config).save_pretrained(output_directory)
    return output_directory
