"""The word2vec, GloVe and fastText files.

Each entry is a token and then its vector: in text a line of decimal numbers, in binary a space and little-endian
float32. A header "count size" may come first, and in binary must. Only ASCII blanks separate, so a token may hold any
other. Entries are read in blocks, so a header's promise allocates nothing.
"""

import codecs
import contextlib
import gzip
import io
import itertools
import os
import re
import statistics
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from fastla._atomic import replacing

FORMATS = ("word2vec", "binary", "glove")
_HEADER = re.compile(rb"\s*(\d+)[ \t]+(\d+)\s*")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_FASTTEXT_MODEL = (793712314).to_bytes(4, "little")
_BLOCK_BYTES = 1 << 20
_SAMPLE = 25  # lines that tell the size of the vectors if there is no header

Block = tuple[list[bytes], np.ndarray]


def read(
    path: str | os.PathLike[str], binary: bool | None, limit: int | None, errors: str
) -> tuple[list[str], np.ndarray]:
    """The tokens and their float32 vectors."""
    with open(path, "rb") as raw, gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw as file:
        try:
            return _read(file, binary, limit, errors)
        except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"Cannot read {path}: {str(error).rstrip('.')}.") from error


def _read(file: Any, binary: bool | None, limit: int | None, errors: str) -> tuple[list[str], np.ndarray]:
    start = file.read(_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)
    if start.startswith(_FASTTEXT_MODEL):
        raise ValueError("it is a whole fastText model; load the .vec file that comes with it")
    first, _, rest = start.lstrip().partition(b"\n")
    header = _HEADER.fullmatch(first)
    count, size = map(int, header.groups()) if header else (None, None)
    if size == 0:
        raise ValueError("the header gives vectors of size 0")
    if binary or (binary is None and size and _is_binary(rest, size)):
        if size is None:
            raise ValueError('a binary file must start with a line "count size"')
        blocks = _binary_blocks(file, rest, size, limit)
    elif b"\0" in first or b"\r" in first.strip():
        raise ValueError("it is neither binary word2vec nor UTF-8 text with lines that end in LF or CRLF")
    else:
        lines = enumerate(itertools.chain(io.BytesIO(start + file.readline()), file), 1)
        entries = ((number, line) for number, line in lines if line and not line.isspace())
        blocks = _text_blocks(itertools.islice(entries, bool(header), limit and limit + bool(header)), size)
    words: list[str] = []
    values = bytearray()
    for tokens, vectors in blocks:
        for token in tokens:
            try:
                words.append(token.decode("utf-8", errors))
            except UnicodeDecodeError:
                hint = 'unicode_errors="replace" loads it all the same'
                raise ValueError(f"the token of entry {len(words) + 1}, {token[:40]!r}, is not UTF-8; {hint}") from None
        if len(bad := np.flatnonzero(~np.isfinite(vectors).all(axis=1))):
            at = len(words) - len(tokens) + bad[0]
            raise ValueError(f"entry {at + 1}, {words[at]!r}, has a value that is NaN or beyond float32")
        values += vectors.data
    if count is not None and len(words) != min(count, limit or count):
        where = f"ends before entry {len(words) + 1}" if len(words) < count else f"goes on to entry {count + 1}"
        raise ValueError(f"the header promises {count} entries, but the file {where}")
    if not words:
        raise ValueError("it has no entries")
    return words, np.frombuffer(values, np.float32).reshape(len(words), -1)


def _numbers_at_end(line: bytes) -> int:
    """How many fields after the first are numbers, counted from the end."""
    count = 0
    with contextlib.suppress(ValueError):
        for field in line.split()[:0:-1]:
            float(field)
            count += 1
    return count


def _is_binary(entries: bytes, size: int) -> bool:
    if _numbers_at_end(entries.lstrip().partition(b"\n")[0]) >= size and (size > 1 or not _CONTROL.search(entries)):
        return False
    vector = entries.partition(b" ")[2][: 4 * size]
    return bool(_CONTROL.search(entries[:4096])) or "\ufffd" in vector.decode("utf-8", "replace")[:-1]


def _binary_blocks(file: IO[bytes], data: bytes, size: int, limit: int | None) -> Iterator[Block]:
    done = 0
    while True:
        tokens, vectors, at = [], [], 0
        while done != limit and 0 <= (gap := data.find(b" ", at)) < len(data) - 4 * size:
            tokens.append(data[at:gap].lstrip(b"\n"))  # the original tool ends each entry with a newline
            at, done = gap + 1 + 4 * size, done + 1
            vectors.append(data[gap + 1 : at])
        if tokens:
            yield tokens, np.frombuffer(b"".join(vectors), "<f4").astype(np.float32, copy=False).reshape(-1, size)
        if done == limit:
            return
        more = file.read(max(_BLOCK_BYTES, len(data) - at))
        data = data[at:] + more
        if not more:
            if data.strip():
                raise ValueError(f"the file ends inside entry {done + 1}, {data.split()[0][:40]!r}")
            return


def _usual_size(lines: Iterable[bytes]) -> int:
    return max(statistics.multimode(map(_numbers_at_end, lines)), default=0)


def _numbered(lines: list[bytes], size: int) -> bool:
    """Whether vectors of this size leave tokens such as "item 7", rather than ones that end in a vector's element."""
    tokens = [_split(line, size)[0] for line in lines]
    whole = all(token.split()[-1].isdigit() for token in tokens if _numbers_at_end(token))
    return whole and not all(field.isdigit() for line in lines for field in line.split()[-size:])


def _text_blocks(lines: Iterator[tuple[int, bytes]], size: int | None) -> Iterator[Block]:
    block = list(itertools.islice(lines, _SAMPLE))
    # A token such as "route 66" ends in a number too, so the size is that of most lines.
    usual = _usual_size(line for _, line in block)
    if size and len(block) > 2 and usual > size and not _numbered([line for _, line in block], size):
        raise ValueError(f"the header gives vectors of size {size}, but the lines have {usual} numbers")
    if block and not (size or usual):
        raise ValueError(f"line {block[0][0]} is not a token and numbers with blanks between: {block[0][1][:60]!r}")
    size = size or usual
    while block:
        yield _parse(block, size)
        block = list(itertools.islice(lines, 1 + _BLOCK_BYTES // (8 * size)))


def _parse(block: list[tuple[int, bytes]], size: int) -> Block:
    # A line with just one blank a number has its token first, which saves splitting the rest.
    fields = [line.split(None, 1) if line.rstrip().count(b" ") == size else _split(line, size) for _, line in block]
    with contextlib.suppress(ValueError, IndexError):
        vectors = np.loadtxt([entry[1] for entry in fields], np.float32, comments=None, ndmin=2, encoding="ascii")
        if vectors.shape == (len(block), size):
            return [entry[0] for entry in fields], vectors
    tokens, vectors = [], np.empty((len(block), size) if len(block[0][1]) > size else (0, 0), np.float32)
    for row, (number, line) in enumerate(block):
        if (found := _numbers_at_end(line)) < size:
            start = line[:40].decode("utf-8", "replace").strip()
            raise ValueError(f"line {number}, {start!r}, ends in {found} numbers, but a vector has {size}")
        token, *numbers = line.strip().rsplit(None, size)
        tokens.append(token)
        with np.errstate(over="ignore"):
            vectors[row] = list(map(float, numbers))
    return tokens, vectors


def _split(line: bytes, size: int) -> list[bytes]:
    line = line.strip()
    token = line.rsplit(None, min(size, len(line)))[0]
    return [token, line[len(token) :] or b"?"]


def _require_readable(lines: list[bytes], size: int, form: str) -> None:
    """Refuse first lines whose tokens would be read back as numbers."""
    ambiguous = _usual_size(lines) > size
    if form == "glove" and (ambiguous or _HEADER.fullmatch(lines[0])):
        raise ValueError("The glove format cannot tell these tokens from the numbers after them; use 'word2vec'.")
    if ambiguous and len(lines) > 2 and not _numbered(lines, size):
        raise ValueError("Most tokens end in a blank and a number, which text cannot tell from the vector's own.")


def write(path: str | os.PathLike[str], words: list[str], vectors: np.ndarray, form: str) -> None:
    """Write float32 vectors in one of `FORMATS`, with gzip if the name ends in ".gz"."""
    tokens = [word.encode() for word in words]
    for word, token in zip(words, tokens, strict=True):
        if not token or token != token.strip() or re.search(rb"[ \n]" if form == "binary" else rb"[\r\n]", token):
            raise ValueError(f"The {form} format cannot hold the token {word!r}.")
    pattern = b"%b" + b" %.9g" * vectors.shape[1] + b"\n"  # nine digits identify a float32
    entries: Iterable[bytes] = (
        b"%b %b\n" % (token, row.astype("<f4").tobytes()) if form == "binary" else pattern % (token, *row.tolist())
        for token, row in zip(tokens, vectors, strict=True)
    )
    if form != "binary":
        first = [pattern % (token, *row.tolist()) for token, row in zip(tokens[:_SAMPLE], vectors, strict=False)]
        _require_readable(first, vectors.shape[1], form)
    with replacing(path) as raw:
        zipped = os.fspath(path).lower().endswith(".gz")
        with gzip.GzipFile("", "wb", 6, raw, mtime=0) if zipped else contextlib.nullcontext(raw) as file:
            file.write(b"" if form == "glove" else b"%d %d\n" % vectors.shape)
            file.writelines(entries)
