"""Readers that list the samples and labels of directories, tables and arrays."""

from mada.data.readers.class_names import parse_class_names

__all__ = ["parse_class_names"]
