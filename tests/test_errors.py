import pickle
import re

import pytest

import fastpart as fp
from fastpart import errors
from tests.test_layers import SOURCES


@pytest.mark.parametrize(
    ("error", "built_in"),
    [
        (fp.AmbiguousKeyError("it reads as numbers", "k", ["int"]), ValueError),
        (fp.RefusedKeyError("k", 3, "it is too large"), ValueError),
        (fp.BrokenTableError("a row is misplaced"), ValueError),
        (fp.SchemaMismatchError("the columns differ"), TypeError),
        (fp.SchemaMismatchError("the columns differ"), ValueError),
        (fp.SumOverflowError("the sum is too large"), OverflowError),
        (fp.SumOverflowError("the sum is too large"), ValueError),
        (fp.CommitUnknownError(5, "no answer"), OSError),
        (fp.FileChangedError("it was replaced"), OSError),
        (fp.RecoveryError("a file is gone"), OSError),
        (fp.CommitWarning("a folder is left"), UserWarning),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_error_is_fastparts_and_a_built_in_one_also_after_pickling(error, built_in):
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, fp.FastpartError) and isinstance(copy, built_in)
    assert str(copy) == str(error)


def test_all_errors_are_defined_in_one_module_under_one_base():
    definition = re.compile(r"^\s*class \w+\(.*(Error|Exception|Warning)\b", re.MULTILINE)
    assert [file for file, text in SOURCES.items() if definition.search(text)] == ["errors.py"]
    classes = [
        each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, Exception)
    ]
    assert len(classes) > 1 and all(issubclass(each, fp.FastpartError) for each in classes)
