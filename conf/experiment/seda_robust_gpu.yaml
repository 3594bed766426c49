# @package _global_
# A long adversarial distillation for a GPU: a wide student, a stronger attack and many rounds.
defaults:
  - override /data: cifar10
  - override /model: vit_base
  - override /client: seda_robust

federation:
  clients: 10
  rounds: 3

client:
  adversarial:
    clean_weight: 0.2
  student:
    width: 192
    self_attack_steps: 10
    augment: true
    rounds: 200
    lr: 1.0e-3
    batch_size: 64
