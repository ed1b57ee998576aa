# A token for each character of the training text. Others are spelt in bytes.
kind: char
vocab_size: null # at most; null is 8,192
