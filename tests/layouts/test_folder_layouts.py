import re
import uuid

import pytest

from fastpart.layouts.folder.registry import LAYOUTS


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_file_name_gives_its_bucket_and_its_write(layout):
    write_id = str(uuid.uuid4())
    name = layout.make_file_name(write_id, 99_999, 1234, "zstd")
    assert layout.parse_bucket(name) == 99_999 and layout.is_data_file(f"day=1/{name}")
    assert re.findall(r"[0-9a-f]{12}", name)[-1] == write_id[-12:]
