"""Keeps shuffled rows in files on a worker's own disk, as values that Dask can move between workers and spill.

Dask loads all of a task's arguments before it starts the task. So a `Block` holds only the place of its bytes, and a
task reads one batch of it at a time. The bytes themselves travel only when Dask sends the block to another worker.
"""

import os
import pickle
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Self

import pyarrow as pa
from distributed import WorkerPlugin
from distributed.protocol import dask_deserialize, dask_serialize

_ROUND_PREFIX = "fastpart_blocks_"
_EMPTY_BLOCK_BYTES = 64  # About what the object itself takes.
_MAX_STATED_OUTPUT_BYTES = 64 << 20

# Where a batch lies in a file: its offset, its bytes, and the bytes of its rows' partition ids, which follow it.
Extent = tuple[int, int, int]


@dataclass
class Block:
    """The serialized batches that one task has made for a run of partitions, or one piece of those.

    Attributes:
        round_name: The round of a shuffle that made it. Its file lasts while the worker has a key of that round.
        checksum: That of the whole block's bytes, if the block is cut into several pieces.
        piece: Which of those pieces it is.
        failure: Why it could not be sent or received. Dask would try for ever, so the task that reads it raises this.
    """

    round_name: str
    path: str = ""
    extents: list[Extent] = field(default_factory=list)
    checksum: int = 0
    piece: int = 0
    failure: OSError | None = None

    def cut(self, piece: int, num_pieces: int) -> Self:
        """Return one of ``num_pieces`` runs of its batches."""
        start, stop = (len(self.extents) * end // num_pieces for end in (piece, piece + 1))
        return replace(self, extents=self.extents[start:stop], piece=piece)

    def read(self) -> Iterator[tuple[pa.Buffer, pa.Buffer]]:
        """Yield the bytes of each batch, and those of its ids."""
        if self.failure:
            raise self.failure
        if self.extents:
            with pa.OSFile(self.path) as file:
                for offset, batch_bytes, ids_bytes in self.extents:
                    file.seek(offset)
                    yield file.read_buffer(batch_bytes), file.read_buffer(ids_bytes)

    def __sizeof__(self) -> int:  # Dask places tasks and limits its transfers by this.
        return _EMPTY_BLOCK_BYTES + sum(batch_bytes + ids_bytes for _, batch_bytes, ids_bytes in self.extents)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            batches, failure = list(self.read()), None
        except OSError as error:
            batches, failure = [], error
        return _receive_block, (self.round_name, batches, self.checksum, self.piece, failure)


@dataclass
class TaskOutput:
    """All the blocks of one task. Further tasks on the same worker give each of their pieces a key of its own."""

    blocks: list[Block]

    def __sizeof__(self) -> int:
        # Its bytes are never loaded together, but Dask refuses a task whose arguments seem not to fit in memory.
        return min(sum(block.__sizeof__() for block in self.blocks), _MAX_STATED_OUTPUT_BYTES)


class BlockFile:
    """A new file, to which the batches of several blocks are appended in any order."""

    def __init__(self, round_name: str) -> None:
        descriptor, self._path = tempfile.mkstemp(dir=_make_folder(round_name))
        self._file = os.fdopen(descriptor, "wb")

    def append(self, block: Block, batch: Any, ids: Any) -> None:
        block.path = self._path
        block.extents.append((self._file.tell(), self._file.write(batch), self._file.write(ids)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


def _receive_block(
    round_name: str, batches: list[tuple[Any, Any]], checksum: int, piece: int, failure: OSError | None
) -> Block:
    block = Block(round_name, checksum=checksum, piece=piece, failure=failure)
    if batches:
        try:
            with BlockFile(round_name) as file:
                for batch, ids in batches:
                    file.append(block, batch, ids)
        except OSError as error:
            block.failure = error
    return block


@dask_serialize.register((Block, TaskOutput))
def _serialize_for_spill(
    value: Block | TaskOutput, context: Any = None
) -> tuple[dict[str, Any], list[bytes]]:
    """Let Dask spill blocks without a copy, since their bytes are on this worker's disk already."""
    if context:  # It names the sender and the recipient of a transfer.
        raise NotImplementedError  # Dask then pickles the value, which includes the bytes.
    return {"is_block": isinstance(value, Block)}, [pickle.dumps(astuple(value))]


@dask_deserialize.register((Block, TaskOutput))
def _deserialize_from_spill(header: dict[str, Any], frames: list[Any]) -> Block | TaskOutput:
    fields = pickle.loads(frames[0])
    return Block(*fields) if header["is_block"] else TaskOutput([Block(*block) for block in fields[0]])


def make_round_name() -> str:
    """Return a new name for a round of a shuffle. The names of the round's Dask keys must end in a dash and this."""
    return _ROUND_PREFIX + uuid.uuid4().hex


@dataclass
class _RoundFolder:
    """Where this process keeps a round's files, and the keys of that round that each of its workers knows."""

    path: str
    keys: set[tuple[str, Any]] = field(default_factory=set)


# One for the process, since workers that share a process pass blocks to each other without pickling them.
_folders: dict[str, _RoundFolder] = {}


def _make_folder(round_name: str) -> str:
    path = _folders[round_name].path
    os.makedirs(path, exist_ok=True)
    return path


class BlockFolders(WorkerPlugin):
    """Removes a round's files when the worker forgets the round's last key, as it also does if the client is lost."""

    name = "fastpart-block-folders"
    idempotent = True

    def setup(self, worker: Any) -> None:
        self._worker_id, self._parent = worker.id, worker.local_directory

    def transition(self, key: Any, start: str, finish: str, **_: Any) -> None:
        round_name = str(key[0]).rpartition("-")[2] if isinstance(key, tuple) and key else ""
        if not round_name.startswith(_ROUND_PREFIX):
            return
        if round_name not in _folders:
            # The folder gets a new name, since an earlier one of this round may still be being removed.
            _folders[round_name] = _RoundFolder(os.path.join(self._parent, make_round_name()))
        folder = _folders[round_name]
        if finish != "forgotten":
            folder.keys.add((self._worker_id, key))
            return
        folder.keys.discard((self._worker_id, key))
        if not folder.keys:
            del _folders[round_name]
            # This runs on the worker's event loop, which must not wait for the disk.
            threading.Thread(target=shutil.rmtree, args=(folder.path, True), name="fastpart-remove").start()
