defaults:
  - _self_
  - model: vit_tiny
  - data: digits
  - partition: iid
  - strategy: fedavg
  - client: plain
  - recipe: null
  - privacy: none
  - encryption: orthogonal
  - runtime: inprocess
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
output_dir: null # a new directory under ./outputs
keystore: null # in the user's data directory
device: auto
report: true
label: null # the method's name in tables; null derives it from the settings
code_dirs: [] # where else to look for the classes that `_target_` names

data:
  path: null
  train_size: null # totals over all clients; null takes every image
  test_size: null

model:
  pretrained: true
  image_size: null # the checkpoint's own
  positions: null # for a smaller image_size: crop the position grid (AugReg ViTs), or resample it
  options: {} # passed to timm.create_model
  public_data: false # under differential privacy: the run that `name` refers to saw only public data

federation:
  clients: 4
  rounds: 3
  fraction: 1.0
  quorum: 0.5
  connect_timeout: 120
  reply_timeout: 43200
  secure: auto # secure aggregation in runtime=remote; a remote job that cannot use it needs false
  keep_best: null # a metric: keep the round that is best by it on validation images
  patience: null # with keep_best: stop after this many rounds without a better one
  interim_test_size: null # evaluate the rounds before the last on about this many images
  evaluate_every: 1 # evaluate the rounds whose number is a multiple of this, and the last

train:
  mode: full
  head_start: null # the LDA head before round 1; null is true unless it would bypass the method
  loss: cross_entropy
  logit_tau: 1.0 # for loss=logit_adjusted
  optimizer: null # sgd for an AugReg ViT, random weights or a given lr in full mode; else adamw
  lr: null # follows the model, mode, optimiser and head_start; see docs/reference/configuration.md
  head_lr: null # the classifier head's rate; null is lr, unless that is a conservative default
  freeze_batch_norm: null # keep BatchNorm's running statistics; null is true if they are pretrained
  schedule: constant
  momentum: 0.9
  weight_decay: 0.0
  batch_size: 8
  epochs: 1
  augment: false
  patch_drop: 0.0 # the fraction of each image's patches that a training step drops
  max_gradient_norm: null # the gradient norm is clipped to this
  lora_rank: 12
  lora_alpha: 96.0
  lora_exact: true # false also trains the down projection, whose average is inexact
  threads: null # the cores, shared among the clients that run at once
  precision: auto
  compile: auto # only if the run is long enough to amortise it
  cuda_graphs: false # replay training steps as a CUDA graph; not yet run on a GPU

hooks: {}

hydra:
  output_subdir: null
