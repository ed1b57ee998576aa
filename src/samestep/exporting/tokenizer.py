"""A tokenizer for `AutoTokenizer` that gives the very ids that the model was trained on."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import normalizers, processors

from samestep.data.tokenizer import FILE, Tokenizer
from samestep.runs.atomic_io import write_json

Marks = Sequence[Sequence[int]]  # the ids before, between and after the texts of a row


def write_tokenizer(
    folder: Path,
    tokenizer: Tokenizer,
    max_length: int,
    frames: Sequence[Marks] = (),  # for one text and perhaps for two; running text has none
    pad_id: int | None = None,
    segments: bool = False,
) -> None:
    backend = tokenizer.copy_of_backend()
    backend.post_processor = _template(frames, tokenizer) if frames else None
    if frames:  # a row's texts are read without the space around them
        steps = [normalizers.Strip(), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)
    backend.save(str(folder / FILE))

    ids = {"eos": tokenizer.end_id, "unk": tokenizer.unknown_id}
    if frames and frames[0][0]:  # as BERT and RoBERTa have them
        ids |= {"cls": frames[0][0][0], "sep": frames[0][-1][-1], "eos": frames[0][-1][-1]}
        ids["mask"] = tokenizer.token_to_id("[MASK]") or tokenizer.token_to_id("<mask>")
    ids["pad"] = ids["eos"] if pad_id is None else pad_id
    named = {f"{role}_token": tokenizer.id_to_token(i) for role, i in ids.items() if i is not None}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": max_length,
        "model_input_names": ["input_ids", *["token_type_ids"] * segments, "attention_mask"],
        "split_special_tokens": True,  # no text becomes a control token
        "clean_up_tokenization_spaces": False,
    }
    write_json(folder / "tokenizer_config.json", settings | named)


def _template(frames: Sequence[Marks], tokenizer: Tokenizer) -> processors.TemplateProcessing:
    def pieces(marks: Marks) -> list[str]:
        found = [f"mark{number}:0" for number in marks[0]]
        for segment, after in enumerate(marks[1:]):
            found += [f"${'AB'[segment]}:{segment}", *(f"mark{n}:{segment}" for n in after)]
        return found

    used = sorted({number for marks in frames for ids in marks for number in ids})
    special = [
        {"id": f"mark{n}", "ids": [n], "tokens": [tokenizer.id_to_token(n) or ""]} for n in used
    ]
    single, *pair = map(pieces, frames)
    return processors.TemplateProcessing(single, pair[0] if pair else "$A:0 $B:1", special)
