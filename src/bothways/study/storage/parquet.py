"""Parquet encoding of estimates (one method per file, one chunk per row group) and of digests."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from bothways.core.data import Array
from bothways.core.errors import InputError, RunError
from bothways.methods.function_results import split_qualified_term
from bothways.study.definition.cells import name_extra_columns
from bothways.study.storage.chunks import VALUE_COLUMNS, ChunkSpan, ResultChunk
from bothways.study.storage.digests import DIGEST_FIELDS

# Footer entry: [cell key, first replicate, last replicate + 1, terms] for each row group.
_INDEX_KEY = b"bothways.pieces"
# Footer entry of format 2, for each row group: `seconds`, `tracebacks`, `truths`, and in `extras`
# each extra output's column and whether it holds JSON.
_DETAILS_KEY = b"bothways.details"
_NO_DETAILS: Mapping[str, Any] = {"seconds": np.nan, "tracebacks": {}, "extras": {}, "truths": None}


class CorruptFileError(InputError):
    """A file of a store is missing or cannot be decoded."""


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Distinguish a corrupt file from a failed system call, which says nothing about the file."""
    try:
        yield
    except MemoryError:
        raise
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
            raise RunError(f'cannot read "{path}": {error.strerror}.') from error
        raise CorruptFileError(
            f'"{path}" is damaged or missing ({error}). Run the study again to restore its '
            "replicates."
        ) from error


def _encode_grid_columns(rows: Collection[Mapping[str, Any]]) -> dict[str, Any]:
    """Return an array for each key of `rows`. Numbers are doubles, so that all schemas agree."""
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        types = {float if type(v) is int else type(v) for v in values if v is not None}
        column_type = types.pop() if len(types) == 1 else str
        columns[name] = pa.array([None if v is None else column_type(v) for v in values])
    return columns


def _encode_extra(array: Array | None, types: set[type], row_count: int) -> Any:
    """Encode an extra output whose values have `types`. Values of several types become JSON."""
    arrow_type = (
        pa.bool_() if types == {bool} else pa.float64() if types <= {float} else pa.string()
    )
    if array is None:
        return pa.nulls(row_count, arrow_type)
    values = array.T.ravel()
    if len(types) > 1:
        return pa.array([json.dumps(v) if v == v else None for v in values.tolist()], arrow_type)
    return pa.array(
        values if types <= {float} else values.astype(object), arrow_type, from_pandas=True
    )


def _decode_extra(column: Any, is_json: bool) -> Array:
    if column.type == pa.float64():
        return np.asarray(column.to_numpy())
    values = [np.nan if v is None else json.loads(v) if is_json else v for v in column.to_pylist()]
    return np.array(values, object)


def encode_chunks(
    label: str,
    chunks: Sequence[tuple[str, ResultChunk]],
    manifest: Mapping[str, Any],
    extra_types: Mapping[str, set[type]],
) -> bytes:
    """Encode the (cell key, chunk) pairs of the method `label`.

    Every output in `extra_types` gets a column, so that the files of all methods have one schema.
    """
    method, grid_columns = (
        manifest["methods"][label],
        _encode_grid_columns(manifest["cells"].values()),
    )
    method_columns = _encode_grid_columns([*manifest["method_cells"], method["columns"]])
    extra_columns = name_extra_columns(extra_types, [*grid_columns, *method_columns])
    cell_indices = {key: index for index, key in enumerate(manifest["cells"])}

    def build_table(cell_key: str, chunk: ResultChunk) -> Any:
        term_count, replicate_count = chunk.status_codes.shape
        row_count, term_indices = (
            chunk.status_codes.size,
            np.tile(np.arange(term_count), replicate_count),
        )
        names, terms = zip(*map(split_qualified_term, chunk.terms))
        columns = {
            name: pa.repeat(column[cell_indices[cell_key]], row_count)
            for name, column in grid_columns.items()
        }
        columns |= {
            name: pa.repeat(column[-1], row_count) for name, column in method_columns.items()
        }
        columns |= {
            "rep": np.arange(chunk.start, chunk.stop).repeat(term_count),
            "term": pa.array([term or None for term in terms], pa.string()).take(term_indices),
            "method": pa.array([name or method["name"] for name in names]).take(term_indices),
            **{name: values.T.ravel() for name, values in zip(VALUE_COLUMNS, chunk.values)},
            "cell_key": pa.repeat(cell_key, row_count),
            "status": pa.array(chunk.statuses).take(chunk.status_codes.T.ravel()),
        }
        for name, column in extra_columns.items():
            columns[column] = _encode_extra(chunk.extras.get(name), extra_types[name], row_count)
        return pa.table(columns)

    details = [
        {
            "seconds": chunk.seconds,
            "truths": None if chunk.truths is None else chunk.truths.tolist(),
            "tracebacks": dict(chunk.tracebacks),
            "extras": {k: [extra_columns[k], len(extra_types[k]) > 1] for k in chunk.extras},
        }
        for _, chunk in chunks
    ]
    index = json.dumps([[key, chunk.start, chunk.stop, chunk.terms] for key, chunk in chunks])
    sink = pa.BufferOutputStream()
    cell_key, chunk = chunks[0]
    schema = build_table(cell_key, chunk.slice_replicates(0, chunk.start + 1)).schema
    dictionary_columns = [
        *grid_columns,
        *method_columns,
        "cell_key",
        "term",
        "method",
        "status",
        *VALUE_COLUMNS[-2:],
    ]
    with pq.ParquetWriter(
        sink, schema, use_dictionary=dictionary_columns, write_page_checksum=True
    ) as writer:
        for cell_key, chunk in chunks:
            writer.write_table(build_table(cell_key, chunk), row_group_size=chunk.status_codes.size)
        writer.add_key_value_metadata({_INDEX_KEY: index, _DETAILS_KEY: json.dumps(details)})
    return bytes(sink.getvalue())


def read_spans(path: Path) -> list[tuple[str, ChunkSpan]]:
    """Return each row group's cell key and span. Only the footer is read until a span is loaded."""
    with _translate_read_errors(path):
        footer = pq.read_metadata(path)
        index = json.loads(footer.metadata[_INDEX_KEY])
        details = json.loads(footer.metadata.get(_DETAILS_KEY, "[]")) or [_NO_DETAILS] * len(index)
        return [
            (
                key,
                ChunkSpan(
                    start,
                    stop,
                    (*terms,),
                    partial(_read_chunk, path, footer, i, start, terms, details[i]),
                ),
            )
            for i, (key, start, stop, terms) in enumerate(index)
        ]


def _read_chunk(
    path: Path,
    footer: Any,
    row_group: int,
    start: int,
    terms: list[str],
    details: Mapping[str, Any],
) -> ResultChunk:
    with _translate_read_errors(path):
        with pq.ParquetFile(
            path,
            metadata=footer,
            read_dictionary=["term", "method", "status", "cell_key"],
            page_checksum_verification=True,
        ) as file:
            # Every column is read, so that every checksum is verified.
            table = file.read_row_group(row_group, use_threads=False)
        values = np.stack(
            [table[name].to_numpy().reshape(-1, len(terms)).T for name in VALUE_COLUMNS]
        )
        status = table["status"].combine_chunks()
        codes = status.indices.to_numpy().reshape(-1, len(terms)).T
        extras = {
            name: _decode_extra(table[column], is_json).reshape(-1, len(terms)).T
            for name, (column, is_json) in details["extras"].items()
        }
        truths = None if details["truths"] is None else np.array(details["truths"], object)
        statuses, tracebacks = tuple(status.dictionary.to_pylist()), details["tracebacks"]
        return ResultChunk(
            start,
            tuple(terms),
            values,
            codes,
            statuses,
            extras,
            tracebacks,
            details["seconds"],
            truths,
        )


def encode_digests(digests_by_cell: Mapping[str, tuple[Array, Array]]) -> bytes:
    """Encode each cell's indices, (N,), and digests, (N, DIGEST_FIELDS)."""
    indices, digests = zip(*digests_by_cell.values())
    cell_codes = np.arange(len(indices)).repeat([*map(len, indices)])
    columns = {
        "cell_key": pa.DictionaryArray.from_arrays(cell_codes, list(digests_by_cell)),
        "index": np.concatenate(indices),
        **dict(zip(DIGEST_FIELDS, np.concatenate(digests).T)),
    }
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, use_dictionary=["cell_key"], write_page_checksum=True)
    return bytes(sink.getvalue())


def read_digests(path: Path) -> dict[str, tuple[Array, Array]]:
    """Decode a file of `encode_digests`."""
    with _translate_read_errors(path):
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read(use_threads=False)
        cell_keys = table["cell_key"].combine_chunks()
        starts = np.flatnonzero(np.diff(cell_keys.indices.to_numpy(), prepend=-1))
        indices = np.split(table["index"].to_numpy(), starts[1:])
        digests = np.column_stack([table[name].to_numpy() for name in DIGEST_FIELDS])
        rows = zip(indices, np.split(digests, starts[1:]))
        return dict(zip(cell_keys.take(starts).to_pylist(), rows))
