# Every setting is described in docs/configuration.md.
defaults:
  - _self_
  - method: mada
  - critic: margin
  - model: lenet  # may override the critic
  - data: digits  # may override the model
  - task: null
  - ablation: null
  - experiment: null

format_version: 2
seed: 0
out: null  # runs/<date and time>
resume: false
overwrite: false

data:
  name: ???
  root: null  # $MADA_DATA, else the user's cache directory
  download: null  # only into the user's cache directory
  cache: null  # $MADA_CACHE, else the user's cache directory
  cache_gb: 20.0
  source: null
  target: null
  test: null
  labelled: null
  unknown: false
  classes: null
  names: null
  path_column: null
  label_column: null
  class_level: null
  shift: 0.0
  augment: auto

model:
  backbone: ???
  library: timm
  pretrained: false
  weights: null
  frozen: false
  trained_blocks: null  # all
  concat_frozen: false
  patch_mean: false
  normalise: auto  # if frozen
  image_size: null  # the backbone's default
  frozen_image_size: auto  # as for a frozen run
  projection: 0
  dropout: 0.5
  batch_norm: joint

trainer:
  steps: 5000
  batch_size: 64
  optimizer: adamw
  lr: 0.002
  backbone_lr_scale: 1.0
  layer_decay: 1.0
  frozen_start: false
  label_smoothing: 0.0
  weight_decay: 0.05
  device: auto
  precision: auto
  compile: false
  cuda_graph: auto  # with compile
  threads: null
  log_every: 50
  eval_every: null  # four times a run
  checkpoint_every: 500
