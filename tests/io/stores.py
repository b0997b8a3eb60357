"""Stores on this machine: one in memory, moto's S3 and Azurite."""

import base64
import logging
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

from fsspec.implementations.memory import MemoryFileSystem
from pyarrow import fs


def memory_store():
    memory = MemoryFileSystem(skip_instance_cache=True)
    memory.store, memory.pseudo_dirs = {}, [""]
    return memory


class FolderHandler(fs.FileSystemHandler):
    """A remote filesystem with folders and renames, as HDFS is. It keeps its files on the local disk.

    A plain SubTreeFileSystem would not do, since fastpart sees through that to the disk.
    """

    def __init__(self, root):
        self._disk = fs.SubTreeFileSystem(str(root), fs.LocalFileSystem())

    def get_type_name(self):
        return "folders"

    def normalize_path(self, path):
        return path

    def get_file_info(self, paths):
        return self._disk.get_file_info(paths)

    def get_file_info_selector(self, selector):
        return self._disk.get_file_info(selector)

    def create_dir(self, path, recursive):
        self._disk.create_dir(path, recursive=recursive)

    def delete_dir(self, path):
        self._disk.delete_dir(path)

    def delete_file(self, path):
        self._disk.delete_file(path)

    def move(self, source, target):
        self._disk.move(source, target)

    def open_input_file(self, path):
        return self._disk.open_input_file(path)

    def open_output_stream(self, path, metadata):
        return self._disk.open_output_stream(path, compression=None)

    def _refuse(self, *_arguments, **_options):
        raise NotImplementedError("fastpart should not need this request")

    copy_file = delete_dir_contents = delete_root_dir_contents = _refuse
    open_append_stream = open_input_stream = _refuse


def s3_client(port, user="tester", **settings):
    return fs.S3FileSystem(
        access_key=user,
        secret_key="hunter2",
        region="us-east-1",
        endpoint_override=f"http://127.0.0.1:{port}",
        allow_bucket_creation=True,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        **settings,
    )


class S3:
    """moto behind ``gate(request, carry_out)``, which may delay a request, and returns False to deny it or 503 for SlowDown."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self._moto, self._lock = create_backend_app("s3"), threading.Lock()
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.port, self.requests, self.gate = self.server.port, [], None
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        self.filesystem = s3_client(self.port)
        self.filesystem.create_dir("bucket")

    def new_folder(self):
        return f"bucket/{os.urandom(4).hex()}"

    def list_objects(self, folder):
        """Return moto's own records of the objects under a folder, by key."""
        from moto.s3.models import s3_backends

        bucket, _, prefix = folder.partition("/")
        with self._lock:
            keys = s3_backends["123456789012"]["aws"].buckets[bucket].keys
            return {name: keys[name] for name in keys if name.startswith(f"{prefix}/")}

    def uri(self, path, scheme="s3"):
        return f"{scheme}://tester:hunter2@{path}?scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{self.port}"

    def _answer(self, environ, start_response):
        from werkzeug import Request, Response

        request, answers = Request(environ, shallow=True), []
        self.requests.append((request.method, request.path))

        def carry_out():
            with self._lock:  # moto is not safe from several threads.
                answers.append(Response.from_app(self._moto, environ, buffered=True))
            return True

        verdict = self.gate(request, carry_out) if self.gate else carry_out()
        if verdict == 503:
            answers.append(Response("<Error><Code>SlowDown</Code></Error>", 503))
        elif not verdict:
            answers.append(Response("<Error><Code>AccessDenied</Code></Error>", 403))
        return answers[-1](environ, start_response)


@contextmanager
def s3_server():
    store = S3()
    try:
        yield store
    finally:
        store.server.shutdown()


@contextmanager
def azurite(folder):
    """Yield a filesystem on Azurite, which ``npm install azurite`` provides."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    key = base64.b64encode(os.urandom(32)).decode()
    options = ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--location", str(folder), "--silent"]
    command = [
        shutil.which("azurite-blob") or "azurite-blob",
        *options,
        "--skipApiVersionCheck",
        "--disableTelemetry",
    ]
    with subprocess.Popen(
        command, env=os.environ | {"AZURITE_ACCOUNTS": f"shop:{key}"}, stdout=subprocess.DEVNULL
    ) as server:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            address = f"127.0.0.1:{port}"
            yield fs.AzureFileSystem(
                "shop",
                account_key=key,
                blob_storage_authority=address,
                dfs_storage_authority=address,
                blob_storage_scheme="http",
                dfs_storage_scheme="http",
            )
        finally:
            server.terminate()
