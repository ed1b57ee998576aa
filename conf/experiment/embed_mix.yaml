# @package _global_
# BERT-Tiny on three sets of pairs, scored on STS-B. Give data.path, laid out as docs/benchmarks.md says.
defaults:
  - /data@data.sources.sick: pairs
  - /data@data.sources.snli: pairs
  - /data@data.sources.medical: pairs
  - /data@data.sources.stsb: pairs
  - override /data: mix
  - override /model: pretrained
  - _self_

data:
  path: ""
  sources:
    sick:
      path: pairs/sick2014/SICK_train.txt
      text: sentence_A
      text_pair: sentence_B
      where: entailment_judgment=entailment
      valid_fraction: 0
      test_fraction: 0
    snli:
      path: pairs/snli-counterfactual/train.tsv
      text: sentence1
      text_pair: sentence2
      where: gold_label=entailment
      valid_fraction: 0
      test_fraction: 0
    medical:
      path: pairs/medical-question-pairs/mqp.csv
      text: 1
      text_pair: 2
      where: 3=1
      valid_fraction: 0
      test_fraction: 0
    stsb:
      only: valid
      path: glue/STS-B/dev.tsv
      text: sentence1
      text_pair: sentence2
      label: score
model: { name: google/bert_uncased_L-2_H-128_A-2 }
loader: { batch_size: 64 }
trainer: { max_epochs: 3, eval_every: 0 }
