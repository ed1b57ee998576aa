# Several sources of one task. conf/experiment/mix.yaml is an example to copy.
_target_: samestep.data.sources.mix.MixSource
objective: {} # that of the sources, with any keys that are set here

sources: {} # by name, each with the keys of its kind and perhaps weight, sampler, only
path: null # the folder that the sources' paths start from; null is the present one
strategy: null # proportional, round_robin or weighted; null is weighted if there are weights
temperature: null # above 1, evens out the weights, or without those the sources' sizes
