"""Real language models give through samestep what they give through transformers."""

import gzip
import json
import math
import tempfile
from pathlib import Path

import torch

from benchmarks import runs
from benchmarks.measure import cold
from benchmarks.runs import verdict

WINDOW, STEPS, SENTENCES = 256, 30, 100
PREFIX = "translate English to German:"


def gpt2(name: str = "distilbert/distilgpt2") -> None:
    test, keys = runs.data_file("wikitext-2/test.txt"), ["model=pretrained", f"model.name={name}"]
    keys += ["data.train=valid.txt", "data.test=test.txt", "data.valid_fraction=0"]
    keys += [f"data.seq_len={WINDOW}", "loader.batch_size=4"]

    def perplexity(steps: int) -> float:
        result = runs.samestep(test.parent, *keys, f"trainer.max_steps={steps}")
        return result.summary["test"]["perplexity"]

    ours, theirs = perplexity(0), plain_perplexity(name, test.read_text(encoding="utf-8"))
    same = math.isclose(ours, theirs, rel_tol=1e-4)
    print(f"  perplexity {ours:.4f}, in a plain loop {theirs:.4f}: {verdict(same)}")
    tuned = perplexity(STEPS)
    print(f"  after {STEPS} steps on valid.txt {tuned:.4f}: {verdict(tuned < ours)}")


@torch.no_grad()
def plain_perplexity(name: str, text: str) -> float:
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForCausalLM.from_pretrained(name)
    ids = torch.tensor([tokenizer("\n").input_ids + tokenizer(text, verbose=False).input_ids])
    targets = ids.shape[1] - 1
    windows = (ids[:, start : start + WINDOW + 1] for start in range(0, targets, WINDOW))
    return math.exp(sum(model(w, labels=w).loss * (w.shape[1] - 1) for w in windows) / targets)


def t5(name: str = "google-t5/t5-small") -> None:
    import transformers as hf

    source = runs.data_file("multi30k/val.en.gz")
    lines = gzip.decompress(source.read_bytes()).decode().splitlines()[:SENTENCES]
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    with tempfile.TemporaryDirectory() as folder:
        run, typed = Path(folder, "run"), Path(folder, "in.txt")
        typed.write_text("\n".join(lines), encoding="utf-8")
        keys = ["data=seq2seq", f"data.path={source.parent}", "data.source=en", "data.target=de"]
        keys += ["model=pretrained", f"model.name={name}", f"data.prefix={PREFIX}"]
        keys += ["data.objective.beam_size=1", "trainer.max_steps=0", f"cache_dir={folder}/cache"]
        cold("-m", "samestep", "train", *keys, f"run_dir={run}")
        bleu = json.loads((run / "summary.json").read_bytes())["test"]["bleu"]
        print(f"  greedy BLEU on the test split {bleu:.1f}")
        for beams in (1, 5):
            keys = [f"run={run}", f"input={typed}", f"data.objective.beam_size={beams}"]
            ours = cold("-m", "samestep", "predict", *keys).output.splitlines()
            same = 0
            for line, text in zip(lines, ours, strict=True):
                ids = tokenizer(f"{PREFIX} {line}", return_tensors="pt").input_ids
                written = model.generate(ids, num_beams=beams, max_new_tokens=200)[0]
                same += tokenizer.decode(written, skip_special_tokens=True) == text
            print(f"  beam {beams}: {same} of {len(ours)} alike: {verdict(same == len(ours))}")
