"""What `--help` prints."""

import textwrap
from pathlib import Path

USAGE = """\
usage: samestep COMMAND [key=value ...]

  train      train a model                samestep train data.path=book.txt
  inspect    see what it would train on   samestep inspect data.path=book.txt
  prepare    tokenise data ahead of time  samestep prepare data.path=corpus/
  evaluate   score a run                  samestep evaluate run=DIR
  predict    translate, classify, embed   samestep predict run=DIR input=FILE
  generate   continue a text              samestep generate run=DIR prompt='Once upon'
  report     show results and curves      samestep report run=DIR
  export     write a model for others     samestep export run=DIR output=DIR

samestep COMMAND --help has a command's keys, and an example."""

_GROUPS = (
    "data",
    "tokenizer",
    "sampler",
    "loader",
    "model",
    "optim",
    "schedule",
    "experiment",
    "debug",
)
_SOURCE_KEY = (
    "  source=NAME         of a mixture, the source whose keys read the input; by default the first"
)
_OPENING_KEYS = """
  checkpoint=best     or last, or one that was kept, such as step_500
  trust_code=false    true opens a run that names code from outside samestep"""
_RUN_KEYS = f"""{_OPENING_KEYS}
  trainer.device=auto, trainer.precision=auto"""

COMMANDS = {
    "train": """\
usage: samestep train [group=option ...] [key=value ...] [-m] [--config-dir DIR]

Trains a model, and scores it on held-out data. With no arguments it learns a built-in sample.

  samestep train data.path=book.txt model=small trainer.max_minutes=10
  samestep train data=classify data.path=tickets.csv data.text=body data.label=queue
  samestep train -m seed=0,1 optim.lr=0.01,0.02
  torchrun --nproc_per_node=4 -m samestep train data.path=corpus/

{groups}

  data.path=PATH      your file, folder or glob
  run_dir=DIR         by default a new folder in outputs/
  resume=DIR          continue that run
  trainer.max_steps, trainer.max_epochs, trainer.max_minutes, loader.batch_size, optim.lr, seed

Add --cfg job to print every key. {conf_dir} says what each means.""",
    "inspect": """\
usage: samestep inspect [the arguments of train | run=DIR] [step=N]

Prints each split's rows, tokens, lengths, padding, labels and overlap with the training rows, and
a decoded batch. It trains nothing.

  samestep inspect data=classify data.path=tickets.csv data.text=body data.label=queue
  samestep inspect run=outputs/book step=1200

  run=DIR             take the arguments from that run
  step=N              print the rows that step N trains on, and nothing else""",
    "prepare": """\
usage: samestep prepare [the arguments of train]

Tokenises the data into the cache, as the first run on it would.

  samestep prepare data.path=corpus/ tokenizer.vocab_size=16000

  cache_dir=DIR       by default $SAMESTEP_CACHE, or else ~/.cache/samestep""",
    "evaluate": f"""\
usage: samestep evaluate run=DIR [key=value ...]

Prints the scores of the run's held-out splits as JSON.

  samestep evaluate run=outputs/book input=other.txt

  split=valid         or test, for only that one
  input=FILE          score all of this file, folder or glob instead
{_SOURCE_KEY}
  data.path=PATH      where the run's data is now; data.*, loader.* and cache_dir all apply\
{_RUN_KEYS}""",
    "predict": f"""\
usage: samestep predict run=DIR [input=FILE] [output=FILE] [key=value ...]

Writes a line for each line of the input, or for each row if that is a table. Classes and scores
are written as JSON Lines, or as a table if the output ends in .csv or .tsv. So are embeddings,
or as an array if it ends in .npy.

  samestep predict run=outputs/q input=new.csv output=answers.csv

  input=-             a file; by default standard input
  output=-            a file; by default standard output
  overwrite=false     true replaces an output file that exists
{_SOURCE_KEY}
  data.encoding=utf-8    that of the input
  data.objective.beam_size=5    1 is greedy; data.* and loader.* all apply{_RUN_KEYS}""",
    "export": f"""\
usage: samestep export run=DIR [output=DIR]

Writes a run's model for transformers or sentence-transformers where they can run it, and
otherwise for samestep.load. Of a sweep over GLUE tasks, it makes a submission.

  samestep export run=outputs/book output=models/book

  output=DIR          by default export/ in the run; for a submission, a folder or a .zip
  overwrite=false     true replaces an earlier export{_OPENING_KEYS}""",
    "report": """\
usage: samestep report run=DIR

Prints the table of a sweep, or the scores of a run, and draws the learning curves.

  samestep report run=outputs/book

  output=FILE         the picture; by default curves.png in DIR
  overwrite=false     true replaces a picture or sweep.csv that samestep did not write""",
    "generate": f"""\
usage: samestep generate run=DIR [prompt=TEXT] [key=value ...]

Prints the prompt and what the model writes after it.

  samestep generate run=outputs/book prompt='Once upon a time' temperature=0.5

  max_new_tokens=200  it ends sooner at the end of a document
  temperature=0.8     0 always takes the likeliest token
  top_k=null          draw among this many of the likeliest tokens
  top_p=1.0           draw among the likeliest tokens that make up this probability
  seed=0              another seed gives another text{_RUN_KEYS}""",
}


def of(command: str, conf_dir: Path) -> str:
    lines = []
    for group in _GROUPS:
        options = sorted(file.stem for file in (conf_dir / group).glob("*.yaml"))
        line = f"  {f'{group}=':<12}{', '.join(options)}"
        lines.append(textwrap.fill(line, 100, subsequent_indent=" " * 14))
    return COMMANDS[command].format(groups="\n".join(lines), conf_dir=conf_dir)
