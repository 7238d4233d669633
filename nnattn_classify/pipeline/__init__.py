"""Batches, training and prediction, the same for every 2D system."""
