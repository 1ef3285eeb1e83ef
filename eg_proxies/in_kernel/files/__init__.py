"""Saves and restores what a kernel has made, changed or removed outside its volumes. It needs no IPython.

Nothing watches the kernel while it runs. A file has changed if its `ctime`, which no program can set, is later than
the kernel's start. A removal leaves no such trace, so each changed folder is saved with its listing, and the restore
deletes those of the image's entries that the listing lacks.

| Module | Job |
|---|---|
| `disk` | When the kernel began, where its volumes are, and what is never saved |
| `changes` | Finds what has changed |
| `archive` | The stored format |
| `saving`, `unpacking` | Write and read the one part of a save that holds the files |
| `packages` | Fits what pip and conda installed into an image that has changed |
| `open_files`, `imports` | What only the kernel's own process can do, before a save and after a restore |

Paths are bytes, since a name need not be text. They are absolute, and `Disk.root` is put before them.
"""
