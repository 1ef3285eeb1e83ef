"""Code that runs in a Python kernel's pod. The gateway sends its source, so no image needs to have it.

It may use the standard library of Python 3.8, IPython, and whatever the notebook has imported already.
Saved bytes name the functions in `rebuild.py`, so their names and arguments are part of the saved format.
"""
