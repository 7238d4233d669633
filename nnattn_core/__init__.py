"""Code common to all models: data sets, geometry, boxes, metrics, run directories and the training loop."""

__version__ = "0.3.0"
