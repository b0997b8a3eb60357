import importlib
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import fastpart as fp


def by_user_and_score(user, score):
    return (user - 3 if score > 0.5 else user) % 7


def test_compiled_and_plain_agree(set_threads):
    set_threads(3)
    random = np.random.default_rng(0)
    users, scores = random.integers(0, 9, 100_000).astype(np.uint8), random.random(100_000)
    expected = list(map(by_user_and_score, users.tolist(), scores.tolist()))
    chunked = pa.chunked_array([users[:5], users[5:]]).dictionary_encode()
    for jit in (True, False):
        partitioner = fp.CustomPartitioner(7, by_user_and_score, jit=jit)
        assert partitioner.assign(users, scores).tolist() == expected
        assert partitioner.assign(chunked, scores).tolist() == expected
        assert partitioner.get_partition((users[0], 0.9)) == (int(users[0]) - 3) % 7
        assert partitioner.assign([], []).tolist() == []


@pytest.mark.parametrize(
    ("func", "keys", "expected"),
    [(len, ["ab"], 2), (lambda key: key or 0, [None], 0), (lambda key: int(format(key, "b")) % 4, [2], 2)],
)
def test_what_cannot_be_compiled_offers_the_way_out(func, keys, expected):
    with pytest.raises((TypeError, ValueError), match="jit=False"):
        fp.CustomPartitioner(4, func).assign(keys)
    assert fp.CustomPartitioner(4, func, jit=False).assign(keys).tolist() == [expected]


@pytest.mark.parametrize("jit", [True, False])
def test_bad_results(jit):
    partitioner = fp.CustomPartitioner(4, lambda key: 12 // (key + 3) - 4 + key, jit=jit)
    for bad in (2**32 + 4, -4):
        with pytest.raises(ValueError, match=r"row 1: .* outside 0\.\.3"):
            partitioner.assign([0, bad])
    with pytest.raises(ZeroDivisionError):
        partitioner.assign([-3])
    with pytest.raises(TypeError, match="must return an integer"):
        fp.CustomPartitioner(4, lambda key: key / 2, jit=jit).assign([1])


def test_a_lambda_pickles_to_another_process():
    step = 3
    partitioner = fp.CustomPartitioner(4, lambda key: key * step % 4)
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).assign([1, 2]))"
    assert (
        subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(partitioner))
        == b"[3 2]\n"
    )
    assert {pickle.loads(pickle.dumps(partitioner))} == {partitioner}
    step = 1
    assert fp.CustomPartitioner(4, partitioner.func) != partitioner
    with pytest.raises(TypeError, match="no JSON form"):
        partitioner.to_json()


def test_a_missing_numba_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(ImportError, match="pip install numba"):
        fp.CustomPartitioner(4, by_user_and_score)


def test_an_importable_function_is_taken_as_it_is_now(tmp_path, monkeypatch):
    (tmp_path / "settings_of_rules.py").write_text("STEP = 0\n")
    source = "import settings_of_rules\nSHIFT = 0\ndef rule(key):\n    return key + SHIFT + settings_of_rules.STEP\n"
    (tmp_path / "own_rules.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("own_rules")

    def made():
        total = fp.Aggregator(module.rule, lambda a, b: a + b, lambda a, b: a + b)
        return fp.CustomPartitioner(16, module.rule), fp.Shuffle(1, "k", aggregator={"v": total})

    versions = [made()]
    for owner, name, value in [
        (module, "SHIFT", 1),
        (module.settings_of_rules, "STEP", 2),
        (module.rule, "__code__", (lambda key: key + 9).__code__),
    ]:
        setattr(owner, name, value)
        versions.append(made())
    assert [rule.get_partition(0) for rule, _ in versions] == [0, 1, 3, 9]
    assert [shuffle.write({"k": [0], "v": [0]})[0]["v"][0].as_py() for _, shuffle in versions] == [0, 1, 3, 9]
    assert versions[0][0] != versions[1][0] and made()[0] == versions[-1][0]
    assert pickle.loads(pickle.dumps(versions[1][0])).get_partition(0) == 1
