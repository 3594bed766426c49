# @package _global_
# Adversarial distillation: the student is attacked as it learns, and the ViT teaches.
defaults:
  - seda
  - _self_

client:
  adversarial:
    epsilon: 0.031373 # 8/255
    clean_weight: 0.0
  ensemble: null
  student:
    teacher: vit
    temperature: 2.0
    self_attack_steps: 2
    rounds: 36
    lr: 3.0e-3
    schedule: cosine
