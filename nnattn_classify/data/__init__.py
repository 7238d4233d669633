"""Reading, validating and splitting data sets of labelled images and reports."""
