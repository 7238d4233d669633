"""The implementations of deformable attention. They need only torch, and run on Python 3.8 with torch 1.11."""
