"""The entry points of an R kernel, which have the same arguments and frames as a Python kernel's.

They run in a helper: a plain Python process that R starts, and then serves through pipes. R only turns values into
bytes and back. `commands.R` is its end, `link.py` the helper's, and `helper.py` lists the entry points.
"""
