# A model from transformers. It brings its tokenizer, and an optimiser for fine-tuning.
_target_: samestep.models.pretrained.Pretrained
name: ??? # on the Hugging Face hub, or a folder
dropout: null # null keeps the model's own rates; attention dropout is always off
config: null # its config.json, which the run keeps here so that it opens without the model
