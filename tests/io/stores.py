"""A filesystem that, like an object store, moves only single files, and that can die part way."""

from fsspec.implementations.memory import MemoryFileSystem
from pyarrow import fs


class Store(fs.FSSpecHandler):
    def __init__(self):
        memory = MemoryFileSystem(skip_instance_cache=True)
        memory.store, memory.pseudo_dirs = {}, [""]
        super().__init__(memory)
        self.changes_left = float("inf")
        self.filesystem = fs.PyFileSystem(self)

    def _change(self):
        self.changes_left -= 1
        if self.changes_left < 0:
            raise OSError("the store is gone")

    def move(self, src, dest):
        assert self.fs.isfile(src)
        self._change()
        self.fs.copy(src, dest)
        self.delete_file(src)

    def delete_file(self, path):
        self._change()
        super().delete_file(path)

    def delete_dir(self, path):
        self._change()
        super().delete_dir(path)
