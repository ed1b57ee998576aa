"""Small random models, saved as transformers saves them, and one real one."""

import json

import pytest
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from launching import pairs, sentences

from samestep.models.architecture import Transformer
from samestep.models.packing import PaddedSequences, build_rectangular_batch, pack_sequences
from samestep.models.pretrained import Pretrained
from samestep.models.protocols import PackedCausalLM
from samestep.tensors import move_to_device

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
_BERT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
_LARGE = {"initializer_range": 0.3, "max_position_embeddings": 40}
_ENCODER = (hf.BertTokenizer, hf.AutoModel)
_DECODER = (hf.GPT2Tokenizer, hf.AutoModelForCausalLM)
_GROUPED = _BERT | _LARGE | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_SLIDING = _GROUPED | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
_DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
_MODERNBERT = {"local_attention": 4, "mlp_dropout": 0.1, "embedding_dropout": 0.1}
_MODERNBERT |= dict.fromkeys(["bos_token_id", "cls_token_id", "sep_token_id"], 1)
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0}
_KINDS = {
    "bert": (hf.BertTokenizer, hf.AutoModelForMaskedLM, _BERT | _LARGE),
    "electra": (*_ENCODER, _BERT | _LARGE),
    "distilbert": (*_ENCODER, _BERT | _LARGE | {"hidden_dim": 32}),
    "modernbert": (*_ENCODER, _BERT | _LARGE | _MODERNBERT),
    "deberta-v2": (*_ENCODER, _BERT | _LARGE | _DEBERTA | {"pooler_hidden_size": 16}),
    "big_bird": (*_ENCODER, _BERT | _LARGE),  # Some of its weights are never used.
    "mpnet": (*_ENCODER, _BERT | _LARGE),
    "xlm": (*_ENCODER, {"emb_dim": 16, "n_layers": 2, "n_heads": 2}),  # It calls F.dropout.
    "roberta": (hf.RobertaTokenizer, hf.AutoModel, _BERT | _LARGE | {"type_vocab_size": 1}),
    "xlm-roberta": (hf.RobertaTokenizer, hf.AutoModel, _BERT | _LARGE),
    "camembert": (hf.RobertaTokenizer, hf.AutoModel, _BERT | _LARGE),
    "gpt2": (*_DECODER, _BERT | _LARGE),
    "openai-gpt": (*_DECODER, _BERT | _LARGE),  # It has no cache.
    "bert-generation": (*_DECODER, _BERT | _LARGE),  # It is not causal.
    "opt": (
        *_DECODER,
        _BERT | {"ffn_dim": 32, "word_embed_proj_dim": 16, "attention_dropout": 0.1},
    ),
    "llama": (*_DECODER, _GROUPED),
    "mistral": (*_DECODER, _GROUPED | {"sliding_window": 4}),
    "qwen2": (*_DECODER, _SLIDING),
    "qwen3": (*_DECODER, _SLIDING),
    **dict.fromkeys(["t5", "mt5", "umt5"], (hf.T5Tokenizer, hf.AutoModelForSeq2SeqLM, _T5)),
}
VOCAB_SIZE = 320
SOURCE_LENGTHS, TARGET_LENGTHS = [9, 2, 23, 5, 1, 12, 3], [4, 6, 17, 1, 2, 15, 3]


def save_random(kind, output_directory, **changes):
    tokenizer_class, auto, sizes = _KINDS[kind]
    texts = [sentences(50), *(" ".join(pair) for pair in pairs(50))]
    blank = tokenizer_class(extra_ids=0) if kind.endswith("t5") else tokenizer_class()
    tokenizer = blank.train_new_from_iterator(texts, 300, show_progress=False)
    ends = {name: getattr(tokenizer, name) for name in ("pad_token_id", "eos_token_id")}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, vocab_size=VOCAB_SIZE, **ends, **sizes | changes)
    for part in (auto.from_config(config), tokenizer):
        part.save_pretrained(output_directory)
    return output_directory


def build_random_model(model_type, head=None, dropout=0, **changes):
    """Return a wrapped transformers model, or one of samestep's for "builtin" and its variants."""
    torch.manual_seed(0)
    if model_type.startswith("builtin"):
        sizes = {"layers": 2, "width": 16, "heads": 2, "feed_forward": None, "rope_base": 100}
        factory = Transformer(**sizes, dropout=dropout)
        head = model_type.partition("_")[2] or "lm"
    else:
        _, auto, sizes = _KINDS[model_type]
        values = {"model_type": model_type, "vocab_size": VOCAB_SIZE, "pad_token_id": 1}
        values = hf.AutoConfig.for_model(**values | sizes | changes).to_dict()
        factory = Pretrained(name=model_type, dropout=dropout, config=json.dumps(values))
        factory = factory.bind_to_run({}, has_weights=True)
        heads = {hf.AutoModelForCausalLM: "lm", hf.AutoModelForSeq2SeqLM: "seq2seq"}
        head = head or heads.get(auto, "classifier")
    model = {
        "lm": lambda: factory.causal_lm(VOCAB_SIZE),
        "seq2seq": lambda: factory.encoder_decoder(None, VOCAB_SIZE, True),
        "classifier": lambda: factory.classifier(VOCAB_SIZE, ["a", "b", "c"]),
        "embedder": lambda: factory.embedder(VOCAB_SIZE),
    }[head]()
    for parameter in model.parameters():  # Zeros and small weights would hide mistakes.
        if parameter.ndim == 2:
            torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    return model.train()


def create_sequences(lengths):
    """Return random right-padded sequences, with labels and two segments."""
    generator = torch.Generator().manual_seed(sum(lengths))
    ids, labels = torch.randint(2, VOCAB_SIZE, (2, len(lengths), max(lengths)), generator=generator)
    positions, lengths = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    mask = positions < lengths
    return PaddedSequences(ids, mask, (positions > lengths // 2).long(), labels.where(mask, -100))


def get_flat_gradient(loss, model):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    grads = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
    return torch.cat([grad.to_dense().flatten() for grad in grads])


def compute_loss_and_gradients(model, options):
    """Run the sequences of `SOURCE_LENGTHS`, and for seq2seq `TARGET_LENGTHS`, packed."""
    sides = [create_sequences(SOURCE_LENGTHS)]
    if hasattr(model, "generate"):
        sides.append(create_sequences(TARGET_LENGTHS))
    if isinstance(model, PackedCausalLM) and not model.supports_packing:
        batches = [build_rectangular_batch(sides[0].input_ids, sides[0].labels, model.training)]
    else:
        batches = pack_sequences(sides, model.get_packing_options(options))
    output = model(*move_to_device(batches, next(model.parameters()).device))
    loss = output[: len(SOURCE_LENGTHS)].sin().sum() if output.ndim else output
    return loss.detach(), get_flat_gradient(loss, model)


def bert_tiny():
    try:
        hf_hub_download(BERT_TINY, "config.json")
    except Exception:
        pytest.skip(f"{BERT_TINY} cannot be downloaded")
    return BERT_TINY
