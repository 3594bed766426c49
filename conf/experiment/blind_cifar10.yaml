# @package _global_
# A homomorphic student on CIFAR-10, sized for a CPU. Two of the ten clients train in each round, which
# gives five times as many averaged steps for the same work.
defaults:
  - override /data: cifar10
  - override /client: blind

model:
  image_size: 64
  positions: resample # as this recipe was tuned

federation:
  clients: 10
  fraction: 0.2
  rounds: 6

train:
  head_start: false
  optimizer: adamw
  lr: 3.0e-4
  schedule: cosine
  batch_size: 64

client:
  student:
    rounds: 120
