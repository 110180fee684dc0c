import json

import numpy as np
import pytest
import tiny
from tokenizers import Tokenizer

import simplicity_jax as sj

LINES = ["Grüße, $x$", "two\u2028halves", "", "and the end."]


@pytest.fixture
def read(tmp_path):
    def read(name, content, length=8):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return sj.lm.sequences(tmp_path / name, tmp_path, length=length)

    read.tokenizer = Tokenizer.from_file(str(tiny.write(tmp_path) / "tokenizer.json"))
    return read


def test_text_is_kept_whole_and_windows_changes_nothing(read):
    tokens = read("unix.txt", "\n".join(LINES))
    assert read.tokenizer.decode(tokens[tokens >= 0].tolist()) == "\n".join(LINES)
    assert tokens.shape[1] == 8 and (tokens[:-1] >= 0).all()
    np.testing.assert_array_equal(read("w.TXT", "\r\n".join(LINES).encode("utf-8-sig")), tokens)


def test_each_json_line_is_a_document_in_any_form(read):
    documents = [read.tokenizer.encode(line).ids for line in LINES]
    expected = sj.lm.sequences(documents, length=16)
    assert [row[row >= 0].tolist() for row in expected] == [x for x in documents if x]
    texts, ids = [{"text": x} for x in LINES], [{"input_ids": x} for x in documents]
    for rows in (LINES, texts, documents, ids):
        content = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
        np.testing.assert_array_equal(read("a.jsonl", content.encode("utf-8-sig"), 16), expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int64])
def test_arrays_of_tokens(dtype, tmp_path):
    np.save(tmp_path / "tokens.npy", tokens := np.arange(12, dtype=dtype).reshape(2, 6))
    for source in (tokens, tmp_path / "tokens.npy"):
        found = sj.lm.sequences(source, length=4).tolist()
        assert found == [[0, 1, 2, 3], [4, 5, -1, -1], [6, 7, 8, 9], [10, 11, -1, -1]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "a.txt is empty"),
        ("a.txt", " \n" * 20, "a.txt is empty"),
        ("a.txt", "short", "too short: its 5 tokens"),
        ("a.txt", "long enough text".encode("utf-16"), "not UTF-8"),
        ("a.txt", "long enough text".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", '"one"\n{"body": "two"}', "Line 2 of .*a.jsonl"),
        ("a.jsonl", '"one"\n\n"two', "Line 3 of"),
        ("a.jsonl", '{"text": null}', "Line 1 of .* must hold integer"),
        ("a.jsonl", "[1, -100]", "-1 for padding"),
        ("a.npy", "text", "not an array"),
    ],
)
def test_bad_files(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


def test_a_huge_text_is_refused_unread(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(2**25 + 1)
    with pytest.raises(ValueError, match="limit of 32 MiB"):
        sj.lm.sequences(tmp_path / "huge.txt", tmp_path)
