# @package _global_
client:
  _target_: clients.seda.SedaClient
  fine_tune: true # false takes model.name as the trained ViT
  cache_gb: 8 # of tokens on disk, over all clients; the rest are recomputed
  adversarial:
    enabled: true
    epsilon: 0.03
    steps: 1 # FGSM; more is PGD
    clean_weight: 0.5 # the paper's lambda
  ensemble:
    head: cnn
    m: 3
    vote: majority
    subset: 2 # heads in a random vote
    vit_weight: 1.0 # in the vote, beside 1 for each head
    rounds: 8
    epochs: 1
    lr: 1.0e-3
    batch_size: 16
    schedule: constant
  student:
    architecture: patch
    width: 32
    teacher: ensemble
    temperature: 4.0
    self_attack_steps: 0
    augment: false
    mirror: null # with augment: also horizontal flips; null flips only data=cifar10 and cifar100
    rounds: 15
    epochs: 1
    lr: 1.0e-3
    batch_size: 32
    schedule: constant

hooks:
  robustness:
    _target_: strategies.hooks.robustness.ShortRobustness
    budget:
      examples: 64
      attacks: [fgsm, pgd]
      epsilons: [0.03]
      pgd_steps: 10
