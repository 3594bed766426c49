name: medmnist
source:
  _target_: fl_crypt.data.readers.directory.ClassFolders
  size: null # for images that are larger; null is the model's input size
  evaluate: test # val, for tuning; both, to keep the validation images beside the test images
  drop_copies: true # exclude evaluation images that duplicate training images
  pixel_range: null # [LOW,HIGH] for high-bit-depth files that declare none; null detects one for the dataset
  classes: null # the class names; privacy=dp_sgd needs them, and null takes those that occur
  rules: 3 # the reader version; 1 and 2 read the dataset as earlier releases did
