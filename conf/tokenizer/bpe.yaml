# Byte-level byte-pair encoding, fitted to the training text.
kind: bpe
vocab_size: null # at most; null keeps the common tokens, up to 8,192
