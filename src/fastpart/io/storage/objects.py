"""Object stores: S3, Google Cloud Storage and Azure. They have no folders and no rename."""

import os
import pickle
import posixpath
import shutil
import time
from collections import deque
from collections.abc import Collection
from typing import Any

from pyarrow import fs

from fastpart.io.storage.store import Stamp, Store, protocol_of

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

# The callers' last few S3 filesystems, each with ours. A client keeps its connections and credentials between calls.
_s3_clients: deque[tuple[object, fs.FileSystem, fs.FileSystem]] = deque(maxlen=8)


class ObjectStore(Store):
    has_folders = False
    can_rename = False
    max_file_bytes = 4 << 30  # S3 copies at most 5 GiB at once.

    def spark_uri(self, path: str) -> str:
        if (scheme := SPARK_SCHEMES[self.protocol]) != "abfss":
            return f"{scheme}://{path}"
        container, _, rest = path.partition("/")
        return f"abfss://{container}@{self._read_settings()['account_name']}.dfs.core.windows.net/{rest}"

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

    def stamp_files(self, folder: str, names: Collection[str]) -> dict[str, Stamp]:
        """One listing tells of a thousand files."""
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
            word = "container" if SPARK_SCHEMES[self.protocol] == "abfss" else "bucket"
            raise FileNotFoundError(f"there is no {word} {name!r}; check its name, or create it first")

    def make_folder(self, path: str) -> None:
        """A folder exists as soon as a file is in it."""

    def place(self, source: str, target: str) -> None:
        if self._uploads_have_acl():  # pyarrow cannot give a copy an ACL, so the file is uploaded again.
            with self.open(source) as old, self.create(target) as new:
                shutil.copyfileobj(old, new, _UPLOAD_CHUNK_BYTES)
            return
        self.filesystem.copy_file(source, target)
        if SPARK_SCHEMES[self.protocol] == "abfss" and isinstance(self.filesystem, fs.PyFileSystem):
            self._wait_for_copy(source, target)

    def _uploads_have_acl(self) -> bool:
        if isinstance(self.filesystem, fs.PyFileSystem):
            return False
        return any(b"acl" in key.lower() for key in self._read_settings().get("default_metadata") or ())

    def _wait_for_copy(self, source: str, target: str) -> None:
        """adlfs returns when Azure has started a copy. Until that has ended, the target has no bytes."""
        size = self.info(source).size or 0
        deadline, pause = time.monotonic() + _COPY_TIMEOUT_SECONDS + size / _COPY_BYTES_PER_SECOND, 0.01
        while self.info(target).size != size:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the store began to copy {source} to {target}, and has not finished")
            time.sleep(pause := min(2 * pause, 1))

    def _stamp_of(self, info: fs.FileInfo) -> Stamp:
        """A listing may give fractions of a second, and a request for one file does not."""
        return Stamp(info.size, info.mtime_ns and info.mtime_ns // 10**9 * 10**9)


class S3Store(ObjectStore):
    """pyarrow's own S3 client, made again from the caller's settings with those that fastpart needs."""

    def __init__(self, filesystem: fs.FileSystem) -> None:
        super().__init__(_find_s3_client(filesystem))

    def __reduce__(self) -> tuple[Any, ...]:
        return S3Store, (self.filesystem,)  # A pickled client loses its retry strategy.


def is_object_store(filesystem: fs.FileSystem) -> bool:
    return protocol_of(filesystem) in SPARK_SCHEMES


def _is_denial(error: OSError) -> bool:
    return isinstance(error, PermissionError) or "ACCESS_DENIED" in str(error)


def _find_s3_client(given: fs.FileSystem) -> fs.FileSystem:
    settings = given.__reduce__()[1][0]
    # Credentials that are not in the settings come from the environment as it was when the caller's client was made.
    key = (
        os.getpid(),
        pickle.dumps(settings),
        None if settings["access_key"] or settings["anonymous"] else id(given),
    )
    for known, _, client in tuple(_s3_clients):
        if known == key:
            return client
    needed = {
        # By default a client gives up on 503 SlowDown within 3 s.
        "retry_strategy": fs.AwsDefaultS3RetryStrategy(_S3_RETRIES),
        "allow_bucket_creation": False,
        "allow_delayed_open": True,  # A small file then takes one request, and not three.
    }
    client = fs.S3FileSystem(**settings | needed)
    _s3_clients.appendleft((key, given, client))
    return client
