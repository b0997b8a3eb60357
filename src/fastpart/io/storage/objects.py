"""Object stores: S3, Google Cloud Storage and Azure. They have no folders and no rename."""

import logging
import os
import pickle
import posixpath
import shutil
import time
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

from pyarrow import fs

from fastpart.io.storage.store import FinishLater, Stamp, Store

# Each store's scheme in a stock Spark, by the protocol of its filesystem.
SPARK_SCHEMES = {
    **dict.fromkeys(["s3", "s3a", "s3n"], "s3a"),
    **dict.fromkeys(["gcs", "gs"], "gs"),
    **dict.fromkeys(["abfs", "abfss", "az"], "abfss"),
}
_S3_RETRIES = 10  # The pauses double from 50 ms, so they last about 25 s in all.
_UPLOAD_CHUNK_BYTES = 8 << 20
# A copy that Azure makes in the background is given up after this time, and a second more for each megabyte.
_COPY_TIMEOUT_SECONDS, _COPY_BYTES_PER_SECOND = 30, 1 << 20

_NANOSECONDS_PER_SECOND = 10**9

logger = logging.getLogger(__name__)


class _S3Client(NamedTuple):
    key: object
    given: fs.FileSystem  # The caller's, kept alive because the key may hold its id.
    client: fs.FileSystem


# The last few clients. Each keeps its connections and credentials between calls.
_s3_clients: deque[_S3Client] = deque(maxlen=8)


class ObjectStore(Store):
    """Keys in a bucket. A folder is a prefix of keys, and `place` is a copy."""

    has_folders = False
    can_rename = False
    max_file_bytes = 4 << 30  # S3 copies at most 5 GiB at once.
    _word_for_bucket = "bucket"

    def __init__(self, filesystem: fs.FileSystem, uploads_have_acl: bool = False) -> None:
        super().__init__(filesystem)
        self._uploads_have_acl = uploads_have_acl

    def spark_uri(self, path: str) -> str:
        return f"{SPARK_SCHEMES[self.protocol]}://{path}"

    def info(self, path: str) -> fs.FileInfo:
        try:
            return super().info(path)
        except OSError as error:
            # Under a policy for one prefix, S3 may answer 403 and not 404 for a key that is not there.
            folder, _, name = path.rpartition("/")
            if not _is_denial(error) or not folder or name in self.list_entries(folder):
                raise
            return fs.FileInfo(path, fs.FileType.NotFound)

    def folder_info(self, path: str) -> fs.FileInfo:
        try:
            return super().info(path)
        except OSError as error:  # A policy for `table/*` denies a request for the key `table`.
            if not _is_denial(error):
                raise
            return fs.FileInfo(
                path, fs.FileType.Directory if self.list_entries(path) else fs.FileType.NotFound
            )

    def contains_folder(self, path: str) -> bool:
        return bool(self.list_names(path))

    def stamp_files(self, folder: str, names: Collection[str]) -> dict[str, Stamp]:
        """List the files' common folder, since one request then covers a thousand files."""
        if not names:
            return {}
        common = posixpath.commonpath([posixpath.dirname(name) for name in names])
        found = self.list_entries(f"{folder}/{common}".rstrip("/"), recursive=True)
        infos = {name: found.get(name[len(common) :].lstrip("/")) for name in names}
        return {name: self._stamp_of(info) for name, info in infos.items() if info and info.is_file}

    def check_exists(self, path: str) -> None:
        name = path.lstrip("/").partition("/")[0]
        try:
            found = super().info(path[: path.index(name) + len(name)])
        except OSError:  # The caller need not be allowed to see more than its own folder.
            return
        if found.type == fs.FileType.NotFound:
            raise FileNotFoundError(
                f"there is no {self._word_for_bucket} {name!r}; check its name, or create it first"
            )

    def check_writable(self, folder: str, finish_later: FinishLater) -> None:
        finish_later(lambda: self.create(f"{folder}/probe").close(), 0)

    def make_folder(self, path: str) -> None:
        """A folder exists as soon as a file is in it."""

    def place(self, source: str, target: str) -> None:
        if self._uploads_have_acl:  # pyarrow cannot give a copy an ACL, so the file is uploaded again.
            with self.open(source) as old, self.create(target) as new:
                shutil.copyfileobj(old, new, _UPLOAD_CHUNK_BYTES)
            return
        self.filesystem.copy_file(source, target)

    def _stamp_of(self, info: fs.FileInfo) -> Stamp:
        """Keep whole seconds: a listing may give fractions, and a request for one file does not."""
        if info.mtime_ns is None:
            return Stamp(info.size)
        return Stamp(info.size, info.mtime_ns - info.mtime_ns % _NANOSECONDS_PER_SECOND)


class AzureStore(ObjectStore):
    _word_for_bucket = "container"

    def __init__(self, filesystem: fs.FileSystem, account: str | None) -> None:
        super().__init__(filesystem)
        self._account = account

    def spark_uri(self, path: str) -> str:
        container, _, rest = path.partition("/")
        return f"abfss://{container}@{self._account}.dfs.core.windows.net/{rest}"


class AdlfsStore(AzureStore):
    """Azure through fsspec's adlfs, which returns when a copy has started. Until it has ended, the target is empty."""

    def place(self, source: str, target: str) -> None:
        super().place(source, target)
        size = self.info(source).size or 0
        deadline = time.monotonic() + _COPY_TIMEOUT_SECONDS + size / _COPY_BYTES_PER_SECOND
        pause_seconds = 0.01
        while self.info(target).size != size:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the store began to copy {source} to {target}, and has not finished")
            pause_seconds = min(2 * pause_seconds, 1)
            logger.debug("waiting %g s for the copy to %s", pause_seconds, target)
            time.sleep(pause_seconds)


class S3Store(ObjectStore):
    """pyarrow's own S3 client, made again from the caller's settings with those that fastpart needs."""

    def __init__(self, filesystem: fs.FileSystem, uploads_have_acl: bool) -> None:
        super().__init__(_find_s3_client(filesystem), uploads_have_acl)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled client loses its retry strategy, so it is made again.
        return S3Store, (self.filesystem, self._uploads_have_acl)


def _is_denial(error: OSError) -> bool:
    return isinstance(error, PermissionError) or "ACCESS_DENIED" in str(error)


def _find_s3_client(given: fs.FileSystem) -> fs.FileSystem:
    _constructor, (settings,) = given.__reduce__()
    # Credentials that are not in the settings come from the environment as it was when the caller's client was made.
    has_credentials = settings["access_key"] or settings["anonymous"]
    key = (os.getpid(), pickle.dumps(settings), None if has_credentials else id(given))
    for known in tuple(_s3_clients):
        if known.key == key:
            return known.client
    needed = {
        # By default a client gives up on 503 SlowDown within 3 s.
        "retry_strategy": fs.AwsDefaultS3RetryStrategy(_S3_RETRIES),
        "allow_bucket_creation": False,
        "allow_delayed_open": True,  # A small file then takes one request, and not three.
    }
    client = fs.S3FileSystem(**settings | needed)
    _s3_clients.appendleft(_S3Client(key, given, client))
    return client
