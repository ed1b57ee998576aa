"""A reopened or exported T5 has the output head that it was trained with."""

import pytest
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from pretrained_models import save_random

import samestep
from samestep.cli import main


def save_untied_t5(model_type, directory):
    config = hf.AutoConfig.from_pretrained(save_random("t5", directory)).to_dict()
    del config["model_type"], config["scale_decoder_outputs"]
    config = hf.AutoConfig.for_model(model_type, **config | {"tie_word_embeddings": False})
    model = hf.AutoModelForSeq2SeqLM.from_config(config)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(directory)
    return directory


def get_flan_t5():
    try:
        hf_hub_download("google/flan-t5-small", "config.json")
    except Exception:
        pytest.skip("google/flan-t5-small cannot be downloaded")
    return "google/flan-t5-small"


@pytest.mark.parametrize(
    "model_type", ["t5", "mt5", "umt5", pytest.param("flan", marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_reopened_and_exported_logits_equal_the_original(model_type, pair_file, tmp_path):
    name = get_flan_t5() if model_type == "flan" else save_untied_t5(model_type, tmp_path / "model")
    overrides = ["data=seq2seq", f"data.path={pair_file}", "data.objective.beam_size=1"]
    overrides += ["model=pretrained", f"model.name={name}", "trainer.max_steps=0"]
    main(["train", *overrides, "trainer.device=cpu", "run_dir=run"])
    main(["export", "run=run", "output=export"])

    input_ids = torch.tensor([[5, 6, 7, 1]])
    load_model = hf.AutoModelForSeq2SeqLM.from_pretrained
    original = load_model(name)
    assert not torch.equal(original.lm_head.weight, original.shared.weight)
    expected = original(input_ids, decoder_input_ids=input_ids).logits
    for model in (samestep.load("run").task.model.inner.cpu(), load_model("export")):
        torch.testing.assert_close(model(input_ids, decoder_input_ids=input_ids).logits, expected)
