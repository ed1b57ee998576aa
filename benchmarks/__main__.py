"""`python -m benchmarks [all | NAME ...]`, on a machine that is doing nothing else."""

import sys

import torch

from benchmarks import (
    agreement,
    any_text,
    classify,
    commands,
    embed,
    faults,
    fine_tune,
    generate,
    gpu,
    loader,
    multi30k,
    next_item,
    overhead,
    pair_loader,
    release,
    resume,
    scale,
    shakespeare,
    stream,
    throughput,
)
from benchmarks.runs import has_bf16

QUICK = {
    "shakespeare_fast": shakespeare.fast,
    "equal_size": throughput.equal_size,
    "logits_memory": throughput.logits_memory,
    "two_processes": throughput.two_processes,
    "generate": generate.main,
    "latency": commands.latency,
    "loader": loader.main,
}
ALL = QUICK | {
    "release_speed": release.compare_speed,
    "release_quality": release.compare_quality,
    "overhead": overhead.main,
    "large_vocabulary": throughput.large_vocabulary,
    "equal_size_compiled": throughput.compiled,
    "generate_tuned": generate.at_its_best,
    "long_context": throughput.long_context,
    "commands": commands.main,
    "shakespeare": shakespeare.best,
    "any_text": any_text.main,
    "pair_loader": pair_loader.main,
    "multi30k": multi30k.main,
    "bert_tiny": fine_tune.bert_tiny,
    "distilbert": fine_tune.distilbert,
    "classify": classify.main,
    "gpt2": agreement.gpt2,
    "t5": agreement.t5,
    "embed": embed.train,
    "minilm": embed.untrained,
    "no_duplicates": embed.planning,
    "next_item": next_item.main,
    "stream": stream.main,
    "large_text": scale.of_text,
    "odd_text": scale.of_odd_text,
    "large_tables": scale.of_tables,
    "large_plans": scale.of_plans,
    "prepare": scale.against_libraries,
    "resume": resume.main,
    "faults": faults.main,
}
BENCHMARKS = ALL | {"gpu": gpu.main, "picture": shakespeare.picture}

sys.stdout.reconfigure(line_buffering=True)
names = list(ALL) if sys.argv[1:] == ["all"] else sys.argv[1:] or list(QUICK)
if unknown := set(names) - set(BENCHMARKS):
    sys.exit(f"There is no benchmark {min(unknown)}; choose from {', '.join(BENCHMARKS)}.")
bf16 = "with" if has_bf16() else "without"
cpu = torch.backends.cpu.get_cpu_capability()
print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {cpu}, {bf16} native bf16")
if torch.cuda.is_available():
    print(torch.cuda.get_device_name())
for name in names:
    print(name)
    BENCHMARKS[name]()
