"""The default pipeline: preprocessing, sampling, training, tiling and merging."""
