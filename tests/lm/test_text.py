import functools
import json

import numpy as np
import pytest
import tiny
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import simplicity_jax as sj
from simplicity_jax._src.cli.main import main
from simplicity_jax._src.lm import tokenizing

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


@pytest.mark.parametrize("name", ["a.jsonlines", "a.JL", "a.json", "list.json"])
def test_json_under_its_other_names(read, name):
    records = [{"text": line} for line in LINES]
    lines = "\n".join(map(json.dumps, records))
    content = json.dumps(records, indent=2) if name == "list.json" else lines
    np.testing.assert_array_equal(read(name, content.encode("utf-8-sig")), read("a.jsonl", lines))


RIGHT, LEFT, NO = [5, 0, 7, 0, 0], [0, 0, 5, 0, 7], -100


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": RIGHT, "attention_mask": [1, 1, 1, 0, 0], "labels": 1},
        {"input_ids": LEFT, "attention_mask": [0, 0, 1, 1, 1], "labels": LEFT},
        {"input_ids": LEFT, "attention_mask": [0, 0, 1, 1, 1], "labels": [NO, NO, NO, 0, 7]},
        {"input_ids": RIGHT, "labels": [5, 0, 7, NO, NO], "text": "other"},
        {"input_ids": RIGHT, "labels": [NO, 0, 7, NO, NO], "text": None},
        {"input_ids": LEFT, "labels": [NO, NO, 5, 0, 7]},
        {"input_ids": [RIGHT, LEFT], "attention_mask": [[1, 1, 1, 0, 0], [0] * 5]},
    ],
)
def test_a_records_own_padding_is_not_scored(read, record):
    assert read("a.jsonl", json.dumps(record), length=4).tolist() == [[5, 0, 7, -1]]


def test_the_start_token_and_packing(tmp_path):
    def rows(documents, **options):
        return sj.lm.sequences(documents, tmp_path, length=4, **options).tolist()

    documents = [[1, 2, 3, 4], [], [-1, 5, 6, -1], [7]]
    tiny.write(tmp_path, bos_token_id=0, eos_token_id=[9, 8])
    started = [[0, 1, 2, 3], [0, 4, -1, -1], [0, 5, 6, -1], [0, 7, -1, -1]]
    assert rows(documents, start_token=True) == rows(started, start_token=True) == started
    assert rows(documents, pack=True) == [[1, 2, 3, 4], [9, 9, 5, 6]]
    both = rows(documents, pack=True, start_token=True)
    assert both == [[0, 1, 2, 3], [0, 4, 9, 9], [0, 5, 6, 9]]
    assert rows([[1], [2]], pack=True) == [[1, 9, 2, -1]]
    with pytest.raises(ValueError, match="is empty"):
        rows([[]] * 9, pack=True)
    with pytest.raises(TypeError, match="True or False"):
        rows(documents, start_token=0)
    with pytest.raises(ValueError, match="pack needs tokenizer"):
        sj.lm.sequences(documents, pack=True)
    tiny.write(tmp_path)
    with pytest.raises(ValueError, match="names no start token"):
        rows(documents, start_token=True)


def test_the_tokenizer_names_the_start_token_and_adds_no_second(tmp_path):
    tiny.write(tmp_path, bos_token_id=7)
    (tokenizer := trained("bytes")).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": {"content": "<s>"}}')
    (tmp_path / "a.txt").write_text(PROSE[:99], "utf-8")
    found = sj.lm.sequences(tmp_path / "a.txt", tmp_path, length=8, start_token=True)
    assert (found[:, 0] == 0).all() and found[found > 0].size == (found[:, 1:] >= 0).sum()
    assert found[found > 0].tolist() == tokenizer.encode(PROSE[:99]).ids[1:-1]


@pytest.mark.parametrize(("text", "flags"), [("Too short.", []), ("a" * 20, ["--pack"])])
def test_the_command_says_that_one_sequence_is_too_short(text, flags, tmp_path, capsys):
    (tmp_path / "a.txt").write_text(text)
    model = str(tiny.write(tmp_path, eos_token_id=0))
    with pytest.raises(SystemExit) as stopped:
        main(["llc", model, "--text", str(tmp_path / "a.txt"), "--length", "16", *flags])
    assert "a.txt is too short" in f"{stopped.value} {capsys.readouterr().err}"


def test_one_sentence_is_enough_for_a_probe(read):
    assert read("a.txt", "Short.").tolist() == [[*read.tokenizer.encode("Short.").ids, -1, -1]]


WORDS = np.random.default_rng(0).choice(["the", "there", "Grüße", "😀", "12", "\n", " ", " "], 9000)
PROSE = "".join(WORDS)


def trained(kind):
    model, trainer = (models.BPE(), trainers.BpeTrainer)
    if kind == "wordpiece":
        model, trainer = models.WordPiece(unk_token="<s>"), trainers.WordPieceTrainer
    tokenizer = Tokenizer(model)
    if kind == "sentencepiece":  # the whole text is one word
        steps = [normalizers.Prepend("_"), normalizers.Replace(" ", "_")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        split = pre_tokenizers.ByteLevel if kind == "bytes" else pre_tokenizers.Whitespace
        tokenizer.pre_tokenizer = split()
    options = {"vocab_size": 90, "special_tokens": ["<s>"], "show_progress": False}
    tokenizer.train_from_iterator(PROSE.split("\n"), trainer(**options))
    template = {"single": "<s> $A <s>", "special_tokens": [("<s>", 0)]}
    tokenizer.post_processor = processors.TemplateProcessing(**template)
    return tokenizer


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "wordpiece"])
def test_windows_give_the_tokens_of_the_whole_text(read, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "_WINDOW", 1001)
    monkeypatch.setattr(tokenizing, "_OVERLAP", 256)
    (tokenizer := trained(kind)).save(str(tmp_path / "tokenizer.json"))
    text = PROSE + " " * 1500 + PROSE + "12" * 1500 + PROSE
    found, whole = read("a.txt", text, length=2**16)[0], tokenizer.encode(text).ids
    assert found[found >= 0].tolist() == whole


def test_a_long_text_is_never_encoded_whole(read):
    lengths = []

    class Spy:
        def encode(self, text, **options):
            lengths.append(len(text))
            return read.tokenizer.encode(text)

    assert len(tokenizing.tokenize(Spy(), "word " * 2**15)) == 5 * 2**15 and max(lengths) < 70_000


def test_a_tokenizers_dropout_is_turned_off(read, tmp_path):
    tokenizer = trained("bytes")
    expected = tokenizer.encode(PROSE).ids
    tokenizer.model.dropout = 0.3
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert read("a.txt", PROSE, length=len(expected)).tolist() == [expected]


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
        ("a.txt", "s", "no two tokens"),
        ("a.txt", '{"id": 1, "text": "one"}', "End its name in .jsonl"),
        ("a.CSV", "text\none two", "a table, and .csv is not read"),
        ("a.jsonl.gz", b"\x1f\x8b", "Unpack"),
        ("a.json", '[\n"one",\n"two]', "not valid JSON.*line 3"),
        ("a.json", '[{"text": "one"}, {"text": null}]', "Record 2 of"),
        ("a.jsonl", '{"input_ids": [1, 2], "attention_mask": [1]}', "attention_mask"),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}', "neither"),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}', "prompt"),
        ("a.txt", "long enough text".encode("utf-16"), "not UTF-8"),
        ("a.txt", "long enough text".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", '"one"\n{"body": "two"}', "Line 2 of .*a.jsonl"),
        ("a.jsonl", '"one"\n\n"two', "Line 3 of"),
        ("a.jsonl", '"one"\n{"text": null}', 'Line 2 of .* got {"text": null}'),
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


def test_a_start_token_that_the_tokenizer_adds_is_on_every_row(tmp_path):
    tiny.write(tmp_path, eos_token_id=1)
    (tokenizer := trained("bytes")).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text(PROSE[:99], "utf-8")
    read = functools.partial(sj.lm.sequences, tmp_path / "a.txt", tmp_path, length=8)
    start, *others = tokenizer.encode(PROSE[:99]).ids
    assert len(found := read()) > 1 and (found[:, 0] == start).all()
    assert found[:, 1:].ravel()[: len(others)].tolist() == others
    assert (read(pack=True)[:, 0] == start).all() and read(start_token=False)[1, 0] != start
