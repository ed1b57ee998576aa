"""Fine-tune on SST-2 for an epoch with transformers' Trainer. Prints its figures as JSON.

python benchmarks/hf_trainer.py DIRECTORY MODEL LR SEED [fast [DEVICE [MAX_STEPS]]]
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers as hf

from samestep.distributed.context import has_native_bf16


def main(
    folder: str,
    name: str,
    rate: str,
    seed: str,
    fast: str = "",
    device: str = "cpu",
    max_steps: str = "-1",
) -> None:
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    hf.set_seed(int(seed))
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def read(split: str) -> list[dict]:
        lines = Path(folder, f"{split}.tsv").read_text(encoding="utf-8").splitlines()[1:]
        texts, labels = zip(*(line.split("\t") for line in lines), strict=True)
        encoded = tokenizer(list(texts), truncation=True, max_length=128)
        columns = {**encoded, "label": list(map(int, labels))}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    bf16 = has_native_bf16(torch.device(device))  # emulated, it would only slow the peer down
    quicker = {"bf16": bf16, "train_sampling_strategy": "group_by_length"} if fast else {}
    with tempfile.TemporaryDirectory() as work:
        arguments = hf.TrainingArguments(
            work,
            per_device_train_batch_size=32,
            num_train_epochs=1,
            learning_rate=float(rate),
            seed=int(seed),
            max_steps=int(max_steps),
            use_cpu=device == "cpu",
            report_to="none",
            save_strategy="no",  # samestep's clock has no saves either
            disable_tqdm=True,
            **quicker,
        )
        trainer = hf.Trainer(
            hf.AutoModelForSequenceClassification.from_pretrained(name),
            arguments,
            train_dataset=read("train"),
            processing_class=tokenizer,  # so each batch is padded to its longest row
        )
        seconds = trainer.train().metrics["train_runtime"]
        found = trainer.predict(read("dev"))
    accuracy = (found.predictions.argmax(1) == found.label_ids).mean()
    print(json.dumps({"seconds": seconds, "score": float(accuracy)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
