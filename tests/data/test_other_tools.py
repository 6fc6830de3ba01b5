"""Each writer here restates the layout of a tool's own source."""

import csv
import gzip
import json
import lzma
import os
import pickle
import struct
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparseloco_jax.data import prepare
from sparseloco_jax.data.formats import json_stream
from sparseloco_jax.data.rows import Rows, Shape
from sparseloco_jax.errors import UserError
from tests.data.samples import as_bytes, json_lines, opened, prose, read, write_records

DOCUMENTS = [np.arange(1, n) for n in (200, 31, 250)]
TOKENS = np.concatenate(DOCUMENTS)
ENDS = np.cumsum([len(document) for document in DOCUMENTS])


def llmc(folder, dtype):
    header = np.zeros(256, "<i4")
    header[:3] = (20240520, 1, len(TOKENS)) if dtype == "<u2" else (20240801, 7, len(TOKENS))
    (folder / "edu_train_000001.bin").write_bytes(header.tobytes() + TOKENS.astype(dtype).tobytes())


def megatron(folder, dtype):
    TOKENS.astype(dtype).tofile(folder / "web_text_document.bin")
    lengths = np.diff(ENDS, prepend=0)
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8 if dtype == "<u2" else 4, 3, 4)
    arrays = lengths.astype("<i4"), (ENDS - lengths) * np.dtype(dtype).itemsize, np.arange(4)
    (folder / "web_text_document.idx").write_bytes(index + b"".join(a.tobytes() for a in arrays))


def datatrove(folder, dtype, metadata=True):
    TOKENS.astype(dtype).tofile(folder / "00000_shuffled.ds")
    ENDS.astype("<u8").tofile(folder / "00000_shuffled.ds.index")
    (folder / "00001_shuffled.ds").touch()
    if metadata:
        text = f"some/tokenizer|{np.dtype(dtype).itemsize}\n{len(TOKENS)}\n478 T"
        (folder / "00000_shuffled.ds.metadata").write_text(text)


def datatrove_unmerged(folder, dtype):
    datatrove(folder, dtype, metadata=False)


def dolma(folder, dtype):
    TOKENS.astype(dtype).tofile(folder / "part-0-00000.npy")
    with gzip.open(folder / "part-0-00000.csv.gz", "wt") as file:
        rows = zip([0, *ENDS], ENDS, ["a", "b,\n7", "c"], "sss", range(3), strict=False)
        csv.writer(file).writerows(rows)
    np.zeros(999, dtype).tofile(folder / "part-1-00000.npy")
    (folder / "part-1-00000.csv.gz").write_bytes(gzip.compress(b""))


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
@pytest.mark.parametrize("write", [llmc, megatron, datatrove, datatrove_unmerged, dolma])
def test_a_tools_folder_gives_its_tokens_and_a_cut_file_is_refused(tmp_path, caplog, write, dtype):
    write(tmp_path, dtype)
    first = min(p for p in tmp_path.iterdir() if p.suffix in (".bin", ".ds", ".npy"))
    for path in (tmp_path, tmp_path / "*", first):
        assert opened(path, whole=True).validation[:].tolist() == TOKENS.tolist()
    assert not caplog.text
    os.truncate(first, first.stat().st_size - 8)
    with pytest.raises(UserError, match=f"{first.name}.*[Cc]opy (it|both) again"):
        opened(tmp_path)


def test_megatrons_files_go_by_their_prefix_too(tmp_path):
    megatron(tmp_path, "<u2")
    for name in ("web_text_document", "web_text_document.idx"):
        assert len(opened(tmp_path / name, whole=True).validation) == len(TOKENS)


def test_files_that_are_no_tokens_are_refused_for_what_they_are(tmp_path):
    benchmark = np.array([20240522, 1, 5, 90] + [0] * 300, "<i4").tobytes()
    for content, message in [(benchmark, "llm.c model"), (b"PK\x03\x04" + bytes(900), "torch")]:
        (tmp_path / "a.bin").write_bytes(content)
        with pytest.raises(UserError, match=message):
            opened(tmp_path / "a.bin")
    (tmp_path / "a.idx").write_bytes(b"TNTIDX\0\0" + bytes(99))
    (tmp_path / "a.bin").write_bytes(bytes(range(200)))
    with pytest.raises(UserError, match="not Megatron's index"):
        opened(tmp_path / "a.bin")


def test_datatroves_loss_mask_is_followed_and_its_tokenizer_named(tmp_path):
    datatrove(tmp_path, "<u2")
    (TOKENS % 3 > 0).tofile(tmp_path / "00000_shuffled.ds.loss")
    row = Rows(opened(tmp_path, whole=True).validation, Shape(8, masked=True))[2]
    assert row.tokens.tolist() == list(range(17, 26))
    assert row.counted.tolist() == [token % 3 > 0 for token in range(18, 26)]
    (TOKENS + 300).astype("<u2").tofile(tmp_path / "00000_shuffled.ds")
    with pytest.raises(UserError, match=r"data\.tokenizer.*'some/tokenizer'"):
        opened(tmp_path)


def nanogpt(folder, meta):
    text = "".join(prose(9))
    characters = sorted(set(text))
    tokens = np.array([characters.index(c) for c in text], "<u2")
    tokens[:-100].tofile(folder / "train.bin")
    tokens[-100:].tofile(folder / "val.bin")
    (folder / "meta.pkl").write_bytes(meta(characters))
    (folder / "input.txt").write_text(text)
    (folder / "prepare.py").write_text("import os\n")
    return text


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("order", [("itos", "stoi"), ("stoi", "itos")])
def test_nanogpts_folder_gives_its_split_and_its_characters(tmp_path, protocol, order):
    def meta(characters):
        itos = dict(enumerate(characters))
        tables = {"itos": itos, "stoi": {c: n for n, c in itos.items()}}
        return pickle.dumps({"vocab_size": len(itos)} | {k: tables[k] for k in order}, protocol)

    text, corpus = nanogpt(tmp_path, meta), opened(tmp_path)
    assert corpus.tokenizer.decode(corpus.train[:]) == text[:-100]
    assert corpus.tokenizer.encode(text[-100:]).tolist() == corpus.validation[:].tolist()
    corpus.tokenizer.save(tmp_path / ".saved")
    assert opened(tmp_path, tokenizer=str(tmp_path / ".saved")).fingerprint == corpus.fingerprint


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    nanogpt(tmp_path, lambda characters: pickle.dumps({"vocab_size": 1, "itos": Trap()}))
    with pytest.raises(UserError, match=r"meta\.pkl.*more than numbers and text"):
        opened(tmp_path)
    assert not (tmp_path / "ran").exists()


def save_to_disk(folder, name="data-00000-of-00001.arrow", **columns):
    folder.mkdir(exist_ok=True)
    table = pyarrow.table(columns)
    with pyarrow.ipc.new_stream(folder / name, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    for note in ("state.json", "dataset_info.json"):
        (folder / note).write_text('{"_data_files": []}')


TRAIN, VALIDATION, TEST = prose(9), prose(2, seed=1), prose(2, seed=2)


def dataset_dict(folder):
    (folder / "dataset_dict.json").write_text('{"splits": ["train", "validation", "test"]}')
    for split, texts in {"train": TRAIN, "validation": VALIDATION, "test": TEST}.items():
        save_to_disk(folder / split, text=texts)
    save_to_disk(folder / "train", "cache-8d2f.arrow", indices=[2, 0, 1])


def hub_repository(folder):
    (folder / "data").mkdir()
    (folder / "README.md").write_text("# A card")
    for split, texts in {"train": TRAIN, "test": VALIDATION}.items():
        path = folder / f"data/{split}-00000-of-00001.parquet"
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path)


def dolma_documents(folder):
    for name, content in [
        ("documents/train/a.json.gz", json_lines(TRAIN)),
        ("documents/val/a.json.gz", json_lines(VALIDATION)),
        ("attributes/quality/train/a.json.gz", '{"id": 1, "attributes": {}}'),
    ]:
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_bytes(gzip.compress(content.encode()))


@pytest.mark.parametrize("write", [dataset_dict, hub_repository, dolma_documents])
def test_a_data_sets_own_split_is_kept(tmp_path, write):
    (raw := tmp_path / "test_set").mkdir()
    write(raw)
    prepare([raw], tmp_path / "out")
    for corpus in (opened(raw), opened(tmp_path / "out")):
        assert corpus.train[:].tolist() == as_bytes(TRAIN)
        assert corpus.validation[:].tolist() == as_bytes(VALIDATION)
    halves = opened(raw, validation_fraction=0.5)
    assert [*halves.train[:], *halves.validation[:]] == as_bytes(TRAIN)


def test_tokenized_rows_lose_their_padding_and_keep_their_labels(tmp_path):
    ids, real = [[5, 6, 7, 9], [9, 9, 3, 4]], [[1, 1, 1, 0], [0, 0, 1, 1]]
    labels = [[5, -100, 7, -100], [-100, -100, 3, 4]]
    save_to_disk(tmp_path, input_ids=ids, attention_mask=real, labels=labels)
    row = Rows(opened(tmp_path, whole=True).validation, Shape(5, True, True))[0]
    assert row.tokens.tolist() == [5, 6, 7, 3, 4, 0]
    assert row.counted.tolist() == [False, True, False, True, False]
    assert row.documents.tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 256]}, "--tokenizer"),
        ({"input_ids": [1, -1]}, "--tokenizer"),
        ({"input_ids": [1, 2.5]}, "list of integers"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, "do not shift"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "one for each token"),
    ],
)
def test_a_bad_tokenized_row_is_refused_with_its_line(tmp_path, record, message):
    with pytest.raises(UserError, match=f"line 2.*{message}"):
        opened(write_records(tmp_path / "a.jsonl", [{"input_ids": [1, 2]}, record]))


def test_the_first_of_several_fields_is_read(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "a", "code": "b"}, {"text": "c"}])
    assert read(path, text_field="code,text") == as_bytes(["b", "c"])


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("[[", "[],"),
        ('{"text": [', "{},"),
        ('{"text": "a", "more": [', '"",'),
        ('{"a": "' + 'x,\\"' * 2**17 + '", "b": [', "[0],\n"),
        ("", '{"a":'),
    ],
    ids=range(5),
)
def test_a_small_file_that_unpacks_to_millions_of_values_is_refused_early(
    tmp_path, monkeypatch, start, repeated
):
    monkeypatch.setattr(json_stream, "MAX_VALUES", 2**15)
    # The byte that is not UTF-8 would give another message, if reading got that far.
    content = (start + repeated * 2**20).encode() + b"\xff"
    (path := tmp_path / "a.json.xz").write_bytes(lzma.compress(content, preset=0))
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"line 1: .*(32,768 values|recursion)"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()


@given(st.lists(st.text('\\",[{a', max_size=6), min_size=1, max_size=6), st.integers(1, 5))
def test_only_values_outside_strings_are_counted(strings, block):
    text, tally = json.dumps(strings), json_stream._ValueCounter()
    for at in range(0, len(text), block):
        tally.add(text[at : at + block])
    assert tally.values == len(strings)


def test_a_parquet_row_of_millions_of_values_is_refused_from_the_footer(tmp_path):
    lists = pyarrow.ListArray.from_arrays([0, 2**22], np.zeros(2**22, np.int8))
    pyarrow.parquet.write_table(pyarrow.table({"text": lists}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"row group 1: .* values"):
        read(tmp_path / "a.parquet")
