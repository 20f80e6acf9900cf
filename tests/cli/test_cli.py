import gzip
import re

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_iris

from fastla._cli import main
from fastla._cli.contests import CONTESTS
from fastla._cli.files import read_data

pytestmark = pytest.mark.process
X, Y = load_iris(return_X_y=True)


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr("fastla._cli.compare._PAUSE", 0)


def scores(text):
    return [tuple(map(float, pair)) for pair in re.findall(r"x   .* (-?[\d.]+), (-?[\d.]+)$", text, re.MULTILINE)]


def test_info(capsys):
    assert main(["info"]) == 0
    assert re.search(r"vector width +\d+ bits.*threads +\d+.*BLAS.*cache folder", capsys.readouterr().out, re.DOTALL)


def test_compare_on_the_data_that_ships_with_scikit_learn(capsys):
    assert main(["compare", "--repeat", "1"]) == 0
    text = capsys.readouterr().out
    assert len(scores(text)) == sum(len(contest.datasets) for contest in CONTESTS)
    assert all(ours == pytest.approx(theirs, abs=0.02, rel=0.01) for ours, theirs in scores(text))
    assert "Compiling" in text


def test_compare_on_each_kind_of_file(tmp_path, capsys):
    A = sparse.csr_array(X)
    np.savez(tmp_path / "dense.npz", X=X, y=np.array(list("abc"), "S")[Y])
    np.savez(tmp_path / "csr.npz", data=A.data, indices=A.indices, indptr=A.indptr, shape=A.shape, y=Y)
    B = A.tocsc()
    np.savez(tmp_path / "csc.npz", data=B.data, indices=B.indices, indptr=B.indptr, shape=B.shape, format=b"csc", y=Y)
    dump_svmlight_file(X, Y, str(tmp_path / "iris.txt"))
    for name in ("dense.npz", "csr.npz", "csc.npz", "iris.txt"):
        assert main(["compare", str(tmp_path / name), "--repeat", "1", "--model", "SVC"]) == 0
        [(ours, theirs)] = scores(capsys.readouterr().out)
        assert ours == theirs > 0.85
    np.savez(tmp_path / "width.npz", X=X[:, :3], y=X[:, 3])
    assert main(["compare", str(tmp_path / "width.npz"), "--repeat", "1", "--model", "SVC", "--model", "SVR"]) == 0
    text = capsys.readouterr().out
    assert "SVR" in text
    assert "SVC" not in text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("crlf", b"1 1:2 3:4\r\n\r\n-1 2:5  \r\n"),
        ("bom", b"\xef\xbb\xbf+1 1:2 3:4\n-1 2:5"),
        ("cr", b"# note\r1\t1:2\t3:4\r-1 2:5\r"),
        ("data.gz", gzip.compress(b"1 0:2 2:4\n-1 1:5\n", mtime=0)),
    ],
)
def test_svmlight_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    features, labels = read_data(tmp_path / name)
    assert (features.toarray().tolist(), labels.tolist()) == ([[2, 0, 4], [0, 5, 0]], [1, -1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("none.npz", None, "No such file"),
        ("text.npz", b"1 1:2", "as an .npz file"),
        ("table.csv", b"a,b\n1,2\n", "as an svmlight file"),
        ("empty", b"", "at least one row"),
        ("cut.gz", gzip.compress(b"1 1:2\n" * 99, mtime=0)[:-9], "ended before"),
        ("names.npz", {"features": X}, "needs the arrays X and y"),
        ("short.npz", {"X": X, "y": Y[1:]}, "X has 150 rows"),
        ("nan.npz", {"X": X * np.nan, "y": Y}, "X contains NaN"),
        ("pickled.npz", {"X": X, "y": Y.astype(object)}, "Object arrays cannot be loaded"),
    ],
)
def test_a_bad_file_gets_one_line_that_says_why(tmp_path, capsys, name, content, message):
    if isinstance(content, dict):
        np.savez(tmp_path / name, **content)
    elif content is not None:
        (tmp_path / name).write_bytes(content)
    assert main(["compare", str(tmp_path / name)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
