# @package _global_
strategy:
  _target_: strategies.aggregation.dp_fedavg.PrivateFedAvg
  _name_: DP-FedAvg
  epsilon: null # a budget for all rounds
  noise_multiplier: null # as strategy.epsilon needs it, or else 1
  clipping_norm: 1.0
  delta: 1.0e-5

train:
  head_start: false # the epsilon would not cover its sums
