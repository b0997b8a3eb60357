"""URIs of filesystems: opening them, and showing them without their secrets."""

import re
from typing import NamedTuple
from urllib.parse import quote

from pyarrow import fs

from fastpart.io.storage.objects import SPARK_SCHEMES

_URI = re.compile(
    r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+)://"
    r"(?:(?P<user>[^/@:]*):(?!\d+/)(?P<secret>[^@]*(?:@[^/@]*(?=@))*)@)?"  # A secret may hold slashes; a port is none.
    r"(?P<host>[^/?]*)(?P<path>.*?)(?P<query>\?[\w-]+=.*)?",
    re.DOTALL,
)


class Uri(NamedTuple):
    scheme: str
    user: str | None
    secret: str | None
    host: str
    path: str
    query: str | None

    @staticmethod
    def parse(text: str) -> "Uri | None":
        match = _URI.fullmatch(text)
        return Uri(**match.groupdict()) if match else None

    def __repr__(self) -> str:
        """Credentials, and options that may hold them, are left out."""
        return f"{self.scheme}://{self.host}{self.path}"

    @property
    def bare_path(self) -> str:
        """The path on a filesystem that the caller gave."""
        if self.scheme in SPARK_SCHEMES:
            return self.host.partition("@")[0] + self.path
        return self.path if self.scheme == "hdfs" else self.host + self.path

    def open(self) -> tuple[fs.FileSystem, str]:
        scheme = "s3" if SPARK_SCHEMES.get(self.scheme) == "s3a" else self.scheme
        login = "" if self.secret is None else f"{self.user}:{quote(self.secret, safe='%')}@"
        path = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", quote(self.path, safe="/%"))
        text = f"{scheme}://{login}{self.host}{path}{self.query or ''}"
        try:
            return fs.FileSystem.from_uri(text)
        except (ValueError, OSError, NotImplementedError) as error:
            error_class = OSError if isinstance(error, OSError) else ValueError
            cause = str(error).replace(text, repr(self))
        for secret in filter(None, [login, self.secret, *re.findall(r"=([^&]{6,})", self.query or "")]):
            cause = cause.replace(secret, "...")
        # Raised outside the handler, so that no traceback shows the first error.
        raise error_class(f"cannot open {self!r}: {cause}")


def without_secrets(text: str) -> str:
    uri = Uri.parse(text)
    return repr(uri) if uri else text
