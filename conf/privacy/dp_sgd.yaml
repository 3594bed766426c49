# @package _global_
privacy:
  epsilon: 3.0
  delta: 1.0e-5
  clipping_norm: 1.0

train:
  mode: head # the fewer weights train, the less the noise costs
  head_start: false # the epsilon would not cover its sums
  batch_size: 128 # on average; a larger batch has less noise in its mean
  epochs: 3
  schedule: cosine
  lora_alpha: 4.0 # the head needs a rate that would be too high for the adapters
