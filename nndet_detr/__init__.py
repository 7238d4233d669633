"""Set-prediction detectors for 3D scans."""
