# @package _global_
data:
  name: digits
  source:
    _target_: fl_crypt.data.readers.arrays.Digits
    evaluate: test # val, for tuning; both, to keep the validation images beside the test images
model:
  image_size: 96 # the images are 8x8: 224 px would cost five times as much
  positions: resample # better than crop on the digits' validation images
