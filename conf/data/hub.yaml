name: hub
source:
  _target_: fl_crypt.data.readers.huggingface.HuggingFace
  repository: null # or data.path, for a local copy
  subset: null
  image_column: null # found by type
  label_column: null
  size: null # for images that are larger, or of mixed sizes; null is the model's input size
  group_column: null # a patient's id; null takes a detected one
  group_by: auto # or none
  ids_per_split: false # true if each split numbers its patients afresh
  trust_names: false # true takes each label as one class although it looks like several
  evaluate: test # val, for tuning; both, to keep the validation images beside the test images
  drop_copies: true # exclude evaluation images that duplicate training images
  pixel_range: null # [LOW,HIGH] for high-bit-depth files that declare none; null detects one for the dataset
  classes: null # the class names; privacy=dp_sgd needs them, and null takes those that occur
  rules: 3 # the reader version; 1 and 2 read the dataset as earlier releases did
