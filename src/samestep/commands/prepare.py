"""`samestep prepare`: tokenise the data into the cache, as the first run on it would."""

from samestep import config, process, sources
from samestep.commands.start import Start
from samestep.data.cache import Cache
from samestep.data.contracts import Data
from samestep.data.token_ids import refuse_other_vocabulary
from samestep.settings import TokenizerSettings


def prepare(start: Start) -> None:
    notes = load_data(start).notes
    if process.rank() == 0:
        print(*notes, f"Ready in {Cache.at(start.tree['cache_dir']).root}", sep="\n")


def load_data(start: Start) -> Data:
    tree = start.tree
    source = sources.source(tree)
    if start.given:
        source = source.with_objects(start.given)
    settings = config.parse(TokenizerSettings, tree["tokenizer"], "tokenizer.")
    data = source.prepare(start.tokenizer or settings, Cache.at(tree["cache_dir"]))
    if start.tokenizer and not start.resumes:
        refuse_other_vocabulary(data.files, start.tokenizer)
    return data
