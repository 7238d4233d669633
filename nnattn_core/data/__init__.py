"""Data set layouts, objects, patients, splits and preprocessing."""
