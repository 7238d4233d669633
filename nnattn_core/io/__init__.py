"""Readers and writers of file formats: images, DICOM, tables, pickles, viewer files and checkpoints."""
