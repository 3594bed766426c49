name: cifar10
source:
  _target_: fl_crypt.data.sources.HuggingFace
  repository: uoft-cs/cifar10
  image_column: img
  label_column: label
