defaults: [auto, _self_]
layers: 4
width: 256
heads: null
feed_forward: null
