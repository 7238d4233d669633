#!/bin/sh
# EGDCL's ablation on the data set of hard_fundus.py. Later options override these.
# sh benchmarks/attention/curricula.sh HARD_FUNDUS --out DIR
both=egdcl:curriculum=both plain=egdcl:curriculum=none unadjusted=logit_adjustment=0
curricula=egdcl:curriculum=feature,egdcl:curriculum=sample,$both,$plain
controls=$both:$unadjusted,$plain:$unadjusted,$plain:$unadjusted:focal=2
exec nnattn benchmark --seeds 0,1,2 --folds 0 --steps 100 --set size=64 --models "$curricula,$controls" "$@"
