# @package __global__
defaults:
  - v001
  - _self_

additional_imports: [nndet_detr.nndetection, nnattn_planners.nndetection]
planner: NnattnD3V001
plan: ${planner}_3d

augmentation:
  rotation_x: [-20, 20]
  rotation_y: [-20, 20]
  rotation_z: [-20, 20]
  scale_range: [0.8, 1.4]
  order_data: 1 # cubic interpolation would leave these detectors waiting for data

trainer_cfg: # null leaves a value to the plan
  gpus: ${nnattn_gpus:}
  precision: ${nnattn_precision:${trainer_cfg.gpus}}
  max_num_epochs: null
  initial_lr: null
  weight_decay: null
  swa_epochs: 0

model_cfg:
  nnattn:
    gpus: ${trainer_cfg.gpus}
    mode: ${train.mode}
    preset: null
