name: folder
source:
  _target_: fl_crypt.data.readers.directory.ClassFolders
  size: null # images are resized to this once, and stored; null is the model's input size
  sites: null # whether the top-level directories are sites; null rejects a layout that could be either
  group_by: auto # what marks one patient's images: subfolder, top_folder, file_name, patient_id or none
  ids_per_split: false # true if each split numbers its patients afresh
  ignore: [] # names or patterns of files and directories to exclude, such as [masks]
  trust_names: false # true takes directories as classes although they look like splits, parts, masks or several classes
  evaluate: test # val, for tuning; both, to keep the validation images beside the test images
  drop_copies: true # exclude evaluation images that duplicate training images
  pixel_range: null # [LOW,HIGH] for high-bit-depth files that declare none; null detects one for the dataset
  classes: null # the class names; privacy=dp_sgd needs them, and null takes those that occur
  rules: 3 # the reader version; 1 and 2 read the dataset as earlier releases did
