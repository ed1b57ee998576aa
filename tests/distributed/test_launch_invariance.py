"""With default settings and dropout on, every kind of data takes the same steps on any launch."""

import json
from itertools import batched
from pathlib import Path

import pytest
from launching import ROOT, Run, launch

from samestep.cli import main

# Each runs on its built-in sample, with the model and batch size that the data selects.
WORKLOADS = {
    "lm_window": ["data=lm_window"],
    "lm_stream": ["data=lm_stream"],
    "seq2seq": ["data=seq2seq", "data.objective.beam_size=1"],
    "classify": ["data=classify"],
    "glue": ["data=glue"],
    "pairs": ["data=pairs"],
    "mix": ["data=mix"],
    "custom": ["data=custom", "data.dataset._target_=own_code_samples.Noisy", "model.dropout=0.1"],
    "custom_task": [
        *("experiment=next_item", "data.path=histories.txt"),
        f"--config-dir={ROOT}/examples/next_item",
    ],
}
SHARED = ["trainer.max_steps=30", "trainer.log_every=1", "trainer.device=cpu"]
SHARED += ["trainer.precision=fp32", "trainer.eval_every=0"]
SCRIPT = """
import json, sys
from samestep.cli import main
for arguments in json.loads(sys.argv[1]):
    main(arguments)
"""


@pytest.mark.slow
def test_thirty_steps_agree_on_one_to_four_processes(saved):
    histories = (
        " ".join(str(user * step % 53) for step in range(5 + user % 9)) for user in range(200)
    )
    Path("histories.txt").write_text("\n".join(histories))
    Path("script.py").write_text(SCRIPT)
    pretrained = ["data=classify", "data.max_length=32", "model=pretrained"]
    workloads = WORKLOADS | {"bert": [*pretrained, f"model.name={saved('bert')}"]}

    def build_commands(world_size):
        return [
            ["train", *SHARED, f"run_dir={name}_{world_size}", *overrides]
            for name, overrides in workloads.items()
        ]

    for arguments in build_commands(1):
        main(arguments)
    for world_size in (2, 3, 4):
        for commands in batched(build_commands(world_size), 4, strict=False):
            launch("script.py", json.dumps(commands), ranks=world_size)
    for name in workloads:
        expected = Run(Path(f"{name}_1"))
        assert expected.config["model"]["dropout"] != 0, name
        splits = ["train"] if name == "custom_task" else ["train", "valid"]  # It has no such loss.
        for world_size in (2, 3, 4):
            actual = Run(Path(f"{name}_{world_size}"))
            differences = [
                abs(first - second)
                for split in splits
                for first, second in zip(actual.losses(split), expected.losses(split), strict=True)
            ]
            assert max(differences) < 2e-4, (name, world_size)
