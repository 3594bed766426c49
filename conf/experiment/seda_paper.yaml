# @package _global_
# The SEDA paper's setting. data.path is a directory that holds Normal/ and Tuberculosis/.
defaults:
  - override /data: folder
  - override /model: vit_base
  - override /client: seda

client:
  ensemble:
    batch_size: 30
  student:
    architecture: paper
    batch_size: 30

train:
  head_start: false
