defaults: [auto, _self_]
layers: 2
width: 128
heads: null
feed_forward: null
