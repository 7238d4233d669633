# @package __global__
defaults:
  - augment_cfg: more_modular_ord1
  - io_cfg: offsetV2_obj_bal
  - accelerator_cfg: gpu1_mixed16
  - _self_

additional_imports: [nndet_detr.nndetection]
planner: D3V002Blosc
plan: ${planner}_3d

augment_cfg:
  rotation_x: [-20, 20]
  rotation_y: [-20, 20]
  rotation_z: [-20, 20]
  scale_range: [0.8, 1.4]

accelerator_cfg:
  accelerator: auto # `gpus` is the device count, and stays 1 on a CPU

trainer_cfg: # null leaves a value to the plan
  sweep_key: mAP_IoU_0.10_0.50_0.05
  monitor_key: val/box_${trainer_cfg.sweep_key}
  monitor_mode: max
  max_num_epochs: null
  num_train_batches_per_epoch: 2500
  num_val_batches_per_epoch: 100
  initial_lr: null
  weight_decay: null

model_cfg:
  backbone_kwargs: {}
  task: ${task}
  nnattn:
    preset: null
