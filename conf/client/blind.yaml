# @package _global_
client:
  _target_: clients.blind.BlindClient
  fine_tune: true # false takes model.name as the trained ViT
  student:
    widths: [64, 128, 128, 128] # the channels of 3 to 5 convolutions
    rounds: 40
    epochs: 1
    min_steps: 8 # in a round; a client with few images repeats them
    batch_size: 128
    lr: 0.03
    weight_decay: 0.1
    temperature: 2.0
    teacher_weight: 0.5 # the rest of the loss is on the labels
    augment: true # random shifts
    mirror: null # with augment: also horizontal flips; null flips only data=cifar10 and cifar100

hooks:
  blind:
    _target_: strategies.hooks.blind.EncryptedSample
    examples: 20 # test images that are classified under real encryption, at the end
