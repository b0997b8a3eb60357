"""Compiled loops over buffers. They release the GIL, and the layers above check their arguments."""
