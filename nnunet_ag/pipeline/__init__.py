"""The default U-Net pipeline: nnU-Net's planning, sampling and loss in a resumable, time-limited loop."""
