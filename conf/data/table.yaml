name: table
source:
  _target_: fl_crypt.data.readers.label_table.LabelTable
  table: null # from data.path; null is data.path itself, or the table in it that names the images
  # A column's header. null takes the detected one, and false says that there is none.
  image_column: null
  label_column: null # or a list of columns, one for each class
  split_column: null
  site_column: null
  group_column: null
  size: null # images are resized to this once, and stored; null is the model's input size
  sites: false # whether each site is split separately; partition=site sets it
  group_by: auto # what marks one patient's images: column, file_name, patient_id or none
  ids_per_split: false # true if each split numbers its patients afresh
  trust_names: false # true takes each label as one class although it looks like several
  ignore: [] # names or patterns of files and directories to exclude, such as [masks]
  evaluate: test # val, for tuning; both, to keep the validation images beside the test images
  drop_copies: true # exclude evaluation images that duplicate training images
  pixel_range: null # [LOW,HIGH] for high-bit-depth files that declare none; null detects one for the dataset
  classes: null # the class names; privacy=dp_sgd needs them, and null takes those that occur
  rules: 3 # the reader version; 1 and 2 read the dataset as earlier releases did
