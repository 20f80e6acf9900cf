import gzip
import os

import numpy as np
import pytest

from fastla.embeddings import WordVectors, _formats

TEXT = b"the 0.5 -1 2\n1999 1e-3 0 4\nnew york 1 2 3\nroute 66 3 2 1\na\xc2\xa0b 0 0 0\n\xc2\xa0 7 8 9\n# 1 1 1\n"
WORDS = ["the", "1999", "new york", "route 66", "a\xa0b", "\xa0", "#"]
VECTORS = np.float32([[0.5, -1, 2], [1e-3, 0, 4], [1, 2, 3], [3, 2, 1], [0, 0, 0], [7, 8, 9], [1, 1, 1]])
ROW = np.float32([1, 2, 3]).tobytes()


@pytest.fixture
def load(tmp_path):
    def read(content, **options):
        (tmp_path / "vectors").write_bytes(content)
        return WordVectors.load(tmp_path / "vectors", **options)

    return read


@pytest.fixture
def model(rng):
    return WordVectors([f"w{i}é" for i in range(200)], rng.standard_normal((200, 12), np.float32))


@pytest.mark.parametrize("header", [b"", b"7 3\n"])
@pytest.mark.parametrize(
    "change",
    [
        bytes,
        gzip.compress,
        bytes.rstrip,
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b" \n"),
        lambda text: b"\n" + text.replace(b"\n", b"\n \n"),
        lambda text: text.replace(b" 0", b"\t0").replace(b" 1 ", b"  1 "),
    ],
)
def test_text_as_people_save_it(load, header, change):
    loaded = load(change(header + TEXT))
    assert loaded.words == WORDS
    np.testing.assert_array_equal(loaded.vectors, VECTORS)


def test_a_first_token_that_ends_in_a_number(load):
    assert load(b"route 66 1 2\na 3 4\nb 5 6\n").words == ["route 66", "a", "b"]


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_binary_with_and_without_newlines(load, end):
    tricky = b" \n \n" * 3
    loaded = load(b"2 3\na " + ROW + end + b"\xc3\xa9 " + tricky + end)
    assert (loaded.words, loaded.vectors.tobytes()) == (["a", "é"], ROW + tricky)


@pytest.mark.parametrize("block", [64, 1 << 20])
@pytest.mark.parametrize(("name", "form"), [("a.vec", None), ("a.bin", None), ("a.bin.gz", None), ("a.gz", "glove")])
def test_round_trip(model, tmp_path, monkeypatch, name, form, block):
    monkeypatch.setattr(_formats, "_BLOCK_BYTES", block)
    model.save(tmp_path / name, form)
    for limit in None, 30, 500:
        loaded = WordVectors.load(tmp_path / name, limit=limit)
        assert loaded.words == model.words[:limit]
        np.testing.assert_array_equal(loaded.vectors, model.vectors[:limit])
    assert ((tmp_path / name).read_bytes()[:2] == b"\x1f\x8b") == name.endswith("gz")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no entries"),
        (b"1000000000000 3\na 1 2 3\n", "ends before entry 2"),
        (b"1000000000000 3\na " + ROW, "ends before entry 2"),
        (b"1 1000000000000\na 1 2 3\n", "line 2"),
        (b"1 3\na 1 2 3\nb 1 2 3\n", "entry 2"),
        (b"3 2\na 1 2 3\nb 1 2 3\nc 1 2 3\n", "size 2"),
        (b"2 3\na " + ROW + b"b " + ROW[:5], "inside entry 2"),
        (b"2 3\na " + ROW + b"caf\xc3 " + ROW, "entry 2.*not UTF-8"),
        (b"a 1 2\ncaf\xc3 1 2\n", "entry 2.*not UTF-8"),
        (b"a 1 2 3\nb 1 2 3\nc 1 2", "line 3.*2 numbers"),
        (b"a 1 2 3\nc 1 2", "line 2.*2 numbers"),
        (b"a 1 2\nb 1 2\nc 1 x\n", "line 3"),
        (b"a 1 2\nb 1 nan\n", "entry 2, 'b'"),
        (b"a 1 2\nb 1 1e50\n", "entry 2, 'b'"),
        (b"a,1,2\n", "line 1"),
        ("a 1 2\n".encode("utf-16"), "UTF-8"),
        (gzip.compress(TEXT, mtime=0)[:-12], "ended"),
        (b"\xba\x16\x4f\x2f\x0c\0\0\0", "fastText model"),
    ],
)
def test_bad_files(load, content, message):
    with pytest.raises(ValueError, match=message):
        load(content)


def test_broken_and_repeated_tokens(load):
    loaded = load(b"caf\xc3 1 2\na 3 4\na 5 6\nb 7 8\n", unicode_errors="replace")
    assert (loaded.words, loaded["a", "b"].tolist()) == (["caf\ufffd", "a", "b"], [[3, 4], [7, 8]])


def test_a_failed_save_keeps_the_file(tmp_path):
    (tmp_path / "a.bin").write_text("old")
    with pytest.raises(ValueError, match="new york"):
        WordVectors(WORDS, VECTORS).save(tmp_path / "a.bin")
    assert ((tmp_path / "a.bin").read_text(), os.listdir(tmp_path)) == ("old", ["a.bin"])


def test_most_similar(model):
    unit = model.vectors / np.linalg.norm(model.vectors.astype(float), axis=1, keepdims=True)
    query = unit[0] + unit[1] - unit[2]
    cosines = unit[3:] @ query / np.linalg.norm(query)
    words, scores = zip(*model.most_similar(model.words[:2], model.words[2], topn=7), strict=True)
    assert list(words) == [model.words[3 + i] for i in np.argsort(-cosines)[:7]]
    np.testing.assert_allclose(scores, -np.sort(-cosines)[:7])
    assert model.most_similar(model["w5é"], topn=1) == [("w5é", pytest.approx(1))]
    assert len(model.most_similar("w0é", topn=50, restrict_vocab=4)) == 3
    assert model.similarity("w0é", "w1é") == pytest.approx(unit[0] @ unit[1])
    with pytest.raises(KeyError, match="nothing"):
        model.most_similar("nothing")


def test_a_zero_vector_scores_zero():
    model = WordVectors(WORDS, VECTORS)
    assert model.similarity("the", "a\xa0b") == dict(model.most_similar("the"))["a\xa0b"] == 0
    assert {score for _, score in model.most_similar("a\xa0b")} == {0}


def test_analogies(model, rng, tmp_path):
    asked = [[model.words[i] for i in rng.choice(200, 3, replace=False)] for _ in range(40)]
    answers = [model.most_similar([b, c], a, 2) for a, b, c in asked]
    lines = [
        " ".join([*words, best[i >= 25][0]]).upper() for i, (words, best) in enumerate(zip(asked, answers, strict=True))
    ]
    (tmp_path / "q").write_text("\n".join([": one", *lines[:20], "", ": two", *lines[20:], "a b c d"]), "utf-8")
    assert model.evaluate_analogies(tmp_path / "q") == (25 / 40, 25, 40, 1, {"one": (20, 20), "two": (5, 20)})
    with pytest.raises(ValueError, match="None of the 41"):
        model.evaluate_analogies(tmp_path / "q", case_insensitive=False)
    with pytest.raises(ValueError, match="Question 1"):
        model.evaluate_analogies([("a", "b")])


def test_another_case_of_a_given_word_is_no_answer():
    model = WordVectors(["a", "b", "c", "C", "d", "D"], [[1, 0], [1, 0], [0, 1], [0, 1], [1, -1], [1, 3]])
    assert model.evaluate_analogies([("a", "b", "c", "d")]).correct == 1


@pytest.mark.process
def test_glove(data_folder):
    model = WordVectors.load(data_folder / "glove" / "glove.6B.50d.top100k.txt.gz")
    assert model.evaluate_analogies(data_folder / "word_eval" / "questions-words.txt")[1:4] == (9038, 19230, 314)


def test_tokens_that_all_end_in_a_number(rng, tmp_path):
    words, vectors, path = [f"item {i}" for i in range(5)], rng.normal(size=(5, 3)), tmp_path / "vectors"
    WordVectors(words, vectors).save(path)
    for tokens, form in (words, "glove"), ([f"{word}.5" for word in words], "word2vec"):
        with pytest.raises(ValueError, match="cannot tell"):
            WordVectors(tokens, vectors).save(path, form)
    assert WordVectors.load(path).words == words
    np.testing.assert_array_equal(WordVectors.load(path).vectors, vectors.astype(np.float32))
