"""Decides what is quantized and how. Nothing here changes a model.

``products`` decides for one layer or matrix product, wherever it is called. ``graphs`` adds what only a graph shows,
with ``sharing`` and ``masks``.
"""
