"""Matching and losses. They need only torch and scipy, and run on Python 3.8 with torch 1.11."""
