"""The rows of Parquet files, and of the Arrow files that `datasets` saves, a few at a time."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

from sparseloco_jax.data.formats import json_stream
from sparseloco_jax.data.text import File, byte_blocks
from sparseloco_jax.errors import UserError, require

Columns = Callable[[Sequence[str], str], list[str]]
"""From a file's column names, and its name, to those that are wanted."""
_BATCH_BYTES = 2**24
_MARKS = (b"PAR1", b"ARRO", b"\xff\xff\xff\xff")


def table_rows(path: File, kind: str, wanted: Columns) -> Iterator[tuple[str, Any]]:
    """Each row as a dict, with its place. `kind` is "parquet" or "arrow"."""
    arrow, row = require("pyarrow", "data"), 0
    try:
        with _unpacked(path) as file:
            read = _parquet_batches if kind == "parquet" else _arrow_batches
            for batch in read(file, str(path), wanted):
                # One at a time: in a dictionary column, many rows can share one huge text.
                columns = [(f.name, f.type, batch[i]) for i, f in enumerate(batch.schema)]
                for i in range(batch.num_rows):
                    values = {name: _as_json(c[i].as_py(), type) for name, type, c in columns}
                    row += 1
                    yield f"{path}, row {row}", values
    except (arrow.ArrowException, OSError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"Cannot read {path} as {kind.title()}, after {row} rows: {error}"
        ) from error


def _as_json(value: Any, type: Any) -> Any:
    """As it was before it went into a table, which gives each object the fields of all others."""
    if isinstance(value, dict):
        return {f.name: _as_json(value[f.name], f.type) for f in type if value[f.name] is not None}
    if not isinstance(value, list):
        is_json = value and getattr(type, "extension_name", None) == "arrow.json"
        return json.loads(value) if is_json else value
    if hasattr(type, "item_type"):
        return {key: _as_json(item, type.item_type) for key, item in value}
    if not value or isinstance(value[0], int):
        return value
    return [_as_json(item, type.value_type) for item in value]


@contextlib.contextmanager
def _unpacked(path: File) -> Iterator[BinaryIO]:
    """These formats are read from their end, so not as a stream."""
    with open(path, "rb") as file:
        if file.peek(4)[:4] in _MARKS:
            yield file
            return
    with tempfile.TemporaryFile(buffering=0) as unpacked:
        try:
            unpacked.writelines(byte_blocks(path))
        except OSError as error:
            raise UserError(
                f"Cannot unpack {path} into {tempfile.gettempdir()}: {error.strerror}. Make room "
                "there, or set TMPDIR."
            ) from error
        unpacked.seek(0)
        yield unpacked


def _parquet_batches(file: BinaryIO, name: str, wanted: Columns) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", "data")
    table = parquet.ParquetFile(file)
    columns, metadata = wanted(table.schema_arrow.names, name), table.metadata
    leaves = [
        i
        for i in range(metadata.num_columns)
        if (leaf := table.schema.column(i).path) in columns or leaf.split(".")[0] in columns
    ]
    shared = [c for c in columns if "string" in str(table.schema_arrow.field(c).type)[:12]]
    table = parquet.ParquetFile(
        file, metadata=metadata, read_dictionary=shared, buffer_size=2**20, pre_buffer=False
    )
    for number in range(metadata.num_row_groups):
        # The footer says what a row unpacks to on average, before any of it is unpacked.
        group = metadata.row_group(number)
        chunks, rows = [group.column(i) for i in leaves], max(group.num_rows, 1)
        size = sum(chunk.total_uncompressed_size for chunk in chunks) // rows
        values = sum(chunk.num_values for chunk in chunks) // rows
        if size > 5 * json_stream.MAX_RECORD:
            raise json_stream.too_long(f"{name}, row group {number + 1}")
        if values > json_stream.MAX_VALUES:
            raise json_stream.too_many_values(f"{name}, row group {number + 1}")
        at_once = min(max(_BATCH_BYTES // (size + 8 * values + 1), 1), 64)
        yield from table.iter_batches(at_once, [number], columns, use_threads=False)


def _arrow_batches(file: BinaryIO, name: str, wanted: Columns) -> Iterator[Any]:
    ipc = require("pyarrow.ipc", "data")
    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    reader = ipc.open_file(file) if has_footer else ipc.open_stream(file)
    columns = wanted(reader.schema.names, name)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader:
        yield batch.select(columns)
