name: cifar100
source:
  _target_: fl_crypt.data.readers.huggingface.HuggingFace
  repository: uoft-cs/cifar100
  image_column: img
  label_column: fine_label
  evaluate: test # val, for tuning; both, to keep the validation images beside the test images
