"""Reading and writing DICOM. pydicom and highdicom are imported on first use."""
