"""The reader of BGEN files and their .bgi indexes."""

from ooc.formats.genotypes.bgen.reading import open_file

__all__ = ["open_file"]
