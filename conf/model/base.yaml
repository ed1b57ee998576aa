defaults: [auto, _self_]
layers: 6
width: 384
heads: null
feed_forward: null
