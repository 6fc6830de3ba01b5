import bz2
import gzip
import importlib
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest

from sparseloco_jax.data import documents, prepare, text
from sparseloco_jax.data.files import find_files
from sparseloco_jax.data.formats import json_stream
from sparseloco_jax.errors import UserError
from tests.data.samples import TEXTS, as_bytes, json_lines, prose, read, train_tokenizer

zstd = importlib.import_module(text._ZSTD)
PLAIN = "  Première ligne\n\nand 日本語 🙂\n"
LINES = json_lines(ensure_ascii=False)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Puts block boundaries inside characters, line ends and records."""
    monkeypatch.setattr(text, "BLOCK", 13)


def write(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def two_frames(data):
    return zstd.compress(data[:20]) + zstd.compress(data[20:])


SAVED_AS = {
    "clean": lambda s: s,
    "byte-order mark": lambda s: s.encode("utf-8-sig"),
    "CRLF": lambda s: s.replace("\n", "\r\n"),
    "CR": lambda s: s.replace("\n", "\r"),
    "UTF-16": lambda s: s.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda s: ("\ufeff" + s).encode("utf-16-be"),
    "UTF-16 unmarked": lambda s: s.encode("utf-16-le"),
    "UTF-32": lambda s: s.encode("utf-32"),
    "blank lines around": lambda s: "\n \n" * 9 + s + "\n\n" * 9,
    "no final newline": lambda s: s.rstrip("\n"),
    "gzip": lambda s: gzip.compress(s.encode()),
    "zstd": lambda s: two_frames(s.encode("utf-16")),
    "xz": lambda s: lzma.compress(s.encode()),
    "bzip2": lambda s: bz2.compress(s.encode()),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them_give_the_clean_tokens(tmp_path, form):
    save = SAVED_AS[form]
    assert read(write(tmp_path, "a.txt", save(PLAIN))) == as_bytes([PLAIN])
    assert read(write(tmp_path, "a.jsonl", save(LINES))) == as_bytes(TEXTS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("A.JSONL", json_lines()),
        ("a.JSONL.GZ", gzip.compress(LINES.encode())),
        ("a.jsonl", LINES.replace("}\n", "}\n\n \n")),
        ("a.jsonl", LINES.replace("}\n", "}\n\ufeff")),
        ("a.jsonl", json.dumps([{"text": t} for t in TEXTS])),
        ("a.json", json.dumps([{"text": t, "n": [1.5e3, None]} for t in TEXTS], indent=2)),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", json_lines(indent=2)),
    ],
    ids=range(8),
)
def test_every_layout_of_json_gives_the_same_documents(tmp_path, name, content):
    assert read(write(tmp_path, name, content)) == as_bytes(TEXTS)


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, row_group_size=2)
    return file.getvalue()


def test_parquet_plain_or_packed_gives_its_column(tmp_path):
    data = parquet(id=[1, 2, 3], text=TEXTS)
    assert read(write(tmp_path, "a.PARQUET", data)) == as_bytes(TEXTS)
    assert read(write(tmp_path, "a.parquet.gz", gzip.compress(data))) == as_bytes(TEXTS)


def test_a_null_text_is_counted_and_stops_nothing(tmp_path):
    texts = [None, TEXTS[0], "", *TEXTS[1:], None]
    files = {"a.jsonl": json_lines(texts), "a.json": json.dumps(texts), "a.pq": parquet(text=texts)}
    for name, content in files.items():
        index = prepare([write(tmp_path, name, content)], out := tmp_path / f"{name}.out")
        assert (index.documents, index.empty_documents) == (3, 3)
        assert list((out / "tokens-00000.bin").read_bytes()) == as_bytes(TEXTS)


BAD = [
    ("a.txt", "one\r\ntwo and more\r\ncafé\r\n".encode("cp1252"), "line 3: byte 0xE9"),
    ("a.txt", "one long line\nand\n日".encode()[:-1], "line 3: byte 0xE6"),
    ("a.txt", "one long line\ntwo\0", "line 2: a zero byte"),
    ("a.jsonl", LINES + '{"body": "x", "url": "y"}\n', "line 4: no field 'text'.*'body', 'url'"),
    ("a.jsonl", LINES + '\n{"text": "cut\n' + LINES, "line 5: .*not valid JSON"),
    ("a.jsonl", LINES + '{"text": "open"\n' + LINES, "line 4: .*not valid JSON"),
    ("a.jsonl", LINES + '{"text": "cut', "line 4: .*not valid JSON"),
    ("a.jsonl", LINES + '{"text": 7}\n', "line 4: .*not 7"),
    ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: .*surrogate"),
    ("a.jsonl", '{"text": ' + "[" * 50_000, "line 1"),
    ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: .*cut short"),
    ("a.json", '[{"text": "a"}\n{"text": "b"}]', "line 2: a comma"),
    ("a.json", '["a"]\n["b"]', "line 2: more follows"),
    ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "ended before"),
    ("a.jsonl.zst", two_frames(LINES.encode())[:-3], "ended before"),
    ("a.parquet", parquet(body=["x"], url=["y"]), "no field 'text'.*'body', 'url'"),
    ("a.parquet", parquet(text=[None, None, 7]), "row 3"),
    ("a.parquet", parquet(text=TEXTS)[:-9], "as Parquet"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_file_is_refused_with_its_name_and_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(write(tmp_path, name, content))


def test_a_record_past_the_limit_is_refused_before_the_rest_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_RECORD", 1000)
    assert read(write(tmp_path, "a.jsonl", json_lines(["x" * 950]))) == as_bytes(["x" * 950])
    # The byte that is not UTF-8 would give another message, if reading got that far.
    endless = LINES.encode() + b'{"text": "' + b"x" * 1100 + b"\xff"
    with pytest.raises(UserError, match=r"line 4: .* over the limit"):
        read(write(tmp_path, "a.jsonl", endless))
    with pytest.raises(UserError, match=r"row 1: .* over the limit"):
        read(write(tmp_path, "a.parquet", parquet(text=["x" * 1001])))


@pytest.mark.parametrize("line_end", ["\n", " "])
def test_a_long_document_in_pieces_gives_the_tokenizers_own_tokens(tmp_path, monkeypatch, line_end):
    monkeypatch.setattr(documents, "PIECE", 100)
    monkeypatch.setattr(documents, "BATCH", 1000)
    theirs = train_tokenizer(tmp_path / "bpe")
    whole = "".join(prose(20)).replace("\n", line_end).strip() + "\n"
    assert read(write(tmp_path, "a.txt", whole), tmp_path / "bpe") == [*theirs.encode(whole).ids, 1]


def test_a_folder_is_read_in_order_and_what_is_left_out_is_named(tmp_path, caplog):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    for name in ("b.txt", "a.py", "sub/README", ".DS_Store"):
        write(tmp_path, name, "text")
    write(tmp_path, "logo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    files = find_files([tmp_path, tmp_path / "*.txt"])
    assert [file.name for file in files] == ["a.py", "b.txt", "README"]
    assert all(name in caplog.text for name in (".DS_Store", "logo.png", "b.txt"))


@pytest.mark.parametrize(
    ("names", "warning"),
    [
        (["README.md", "a.jsonlines"], "beside the records"),
        (["part-000", "b.csv"], "syntax and all. Save them as .jsonl (2)"),
        (["a.jsonl", "contest.jsonl"], ""),
    ],
)
def test_a_likely_mistake_is_warned_of(tmp_path, caplog, names, warning):
    find_files([write(tmp_path, name, "a,b\n" if "csv" in name else LINES) for name in names])
    assert warning in caplog.text
    assert bool(warning) == bool(caplog.text)
