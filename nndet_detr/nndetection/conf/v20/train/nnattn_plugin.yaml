# @package __global__
defaults:
  - nnattn_base
  - _self_

module: NnattnPlugin

exp:
  id: ${module}_${model_cfg.nnattn.detector}_${plan}${exp.tag}

model_cfg:
  nnattn:
    detector: ??? # the name of a user's detector
