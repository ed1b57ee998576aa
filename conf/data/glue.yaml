# A task of the GLUE benchmark.
_target_: samestep.data.sources.glue.GlueSource
objective:
  _target_: samestep.tasks.classify.Classify

task: null # cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte or wnli; null follows the name of path
path: null # the folder of all tasks or of one; null downloads the task, or runs the built-in sample
encoding: utf-8 # any Python codec
max_length: 128 # tokens in a row; of two texts, the longer is cut first
padding: longest # of a batch, or max_length
