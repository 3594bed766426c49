# @package _global_
# SEDA's ensemble on CIFAR-10, sized for a CPU. Under a majority vote, the heads outvote the ViT on
# too many clean images.
defaults:
  - override /data: cifar10
  - override /client: seda

data:
  train_size: 25000

model:
  image_size: 128
  positions: resample # as this recipe was tuned

client:
  ensemble:
    vote: average
    vit_weight: 1.2
    rounds: 5
    schedule: cosine

train:
  head_start: false
