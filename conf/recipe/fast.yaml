# @package _global_
# About half the arithmetic of a round, for about a point of accuracy.
train:
  patch_drop: 0.5

federation:
  interim_test_size: 1000
