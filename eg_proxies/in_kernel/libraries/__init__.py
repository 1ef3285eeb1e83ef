"""How the values of particular libraries are pickled. A module here is compiled only for a kernel that needs it.

Saved bytes name functions of these modules, so those functions' names and arguments are part of the saved format.
"""
