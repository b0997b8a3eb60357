"""A real Trino on loopback. TRINO_HOME names its folder, as conda-forge's trino-server has it under opt/trino-server."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def trino_server(folder):
    """Yield a function that runs a statement, and returns its rows and how many rows it read."""
    import trino

    home = Path(os.environ["TRINO_HOME"])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {
        "etc/config.properties": f"coordinator=true\nhttp-server.http.port={port}\ndiscovery.uri=http://127.0.0.1:{port}",
        "etc/catalog/hive.properties": f"connector.name=hive\nhive.metastore=file\nhive.metastore.catalog.dir=file://{folder}/hive\n"
        "hive.security=allow-all\nhive.non-managed-table-writes-enabled=true\nhive.parquet.time-zone=UTC",
        "etc/catalog/iceberg.properties": "connector.name=iceberg\niceberg.catalog.type=TESTING_FILE_METASTORE\n"
        f"hive.metastore.catalog.dir=file://{folder}/iceberg\niceberg.register-table-procedure.enabled=true",
    }
    for name, text in settings.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    (folder / "plugin").mkdir()
    for name in ("hive", "iceberg"):
        (folder / "plugin" / name).symlink_to(home / "plugin" / name)
    properties = {
        "config": "etc/config.properties",
        "jdk.attach.allowAttachSelf": "true",
        "node.environment": "test",
        "node.bind-ip": "127.0.0.1",
        "node.internal-address": "127.0.0.1",
    }
    options = [f"-D{name}={value}" for name, value in properties.items()]
    command = [
        "java",
        "-Xmx2g",
        "-XX:TieredStopAtLevel=1",
        *options,
        "-cp",
        f"{home}/lib/*",
        "io.trino.server.TrinoServer",
    ]
    environment = {name: value for name, value in os.environ.items() if name != "JAVA_TOOL_OPTIONS"}

    def run(statement):
        with trino.dbapi.connect(
            host="127.0.0.1", port=port, user="test", catalog="hive", schema="shop", max_attempts=1
        ) as connection:
            cursor = connection.cursor()
            return cursor.execute(statement).fetchall(), cursor.stats["processedRows"]

    log = folder / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + 240
            while True:
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
                with suppress(trino.exceptions.Error, trino.exceptions.HttpError):
                    if run("SELECT count(*) FROM system.runtime.nodes")[0] == [[1]]:
                        break
                time.sleep(0.5)
            run("CREATE SCHEMA hive.shop")
            run("CREATE SCHEMA iceberg.shop")
            yield run
        finally:
            server.kill()
