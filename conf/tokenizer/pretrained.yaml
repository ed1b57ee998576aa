# A tokenizer that was made elsewhere.
kind: pretrained
name: null # a tokenizer.json, a folder that holds one, or a model on the Hugging Face hub
