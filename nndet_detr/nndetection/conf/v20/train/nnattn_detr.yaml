# @package __global__
defaults:
  - nnattn_base
  - _self_

module: NnattnDETR
