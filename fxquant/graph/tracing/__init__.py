"""Divides a model into traced regions and forwards that stay Python. Start reading at ``capture.py``."""
