# A token for each common word of the training text. Others are spelt in characters and bytes.
kind: word
vocab_size: null # at most; null keeps the common tokens, up to 8,192
