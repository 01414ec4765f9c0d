"""Shadows of classes, containers, iterators and plain data. None of this calls Python code."""
