#!/bin/sh
# Gated, plain and widened U-Nets with equal steps, on all training cases and on a quarter.
# sh benchmarks/attention/gates.sh DATASET --steps STEPS --out DIR
# The sizes suit a CPU. Later options override these, so a GPU can add, for example, --folds 0,1,2,3,4.
exec nnattn benchmark --seeds 0,1,2 --folds 0 \
    --models attention-unet,unet,widened-unet,attention-unet-quarter,unet-quarter,widened-unet-quarter \
    --set spacing=5,4,4 --set patch_size=24,40,48 --set channels=8,16,32,64 --set batch_size=2 "$@"
