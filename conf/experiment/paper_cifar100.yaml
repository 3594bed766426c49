# @package _global_
# Section 5.3 of the block-wise encryption paper. federation.clients=1 is its baseline.
defaults:
  - override /data: cifar100
  - override /model: vit_base

federation:
  clients: 10
  rounds: 10

train:
  head_start: false
