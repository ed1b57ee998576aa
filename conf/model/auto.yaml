# The size that suits the data.
_target_: samestep.models.architecture.Transformer
layers: null # by the data
decoder_layers: null # of an encoder-decoder; null is as many as layers
width: null # by the data
heads: null # null makes heads about 64 wide
feed_forward: null # null is four times width
rope_base: 1000 # the longest wavelength of the rotary positions
dropout: null # of each block's updates, an encoder-decoder's embeddings, a classifier's tokens; by the data
