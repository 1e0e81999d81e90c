"""Writes the tables in this folder, which records_test.cpp reads. It takes pyarrow 21 or newer."""

import datetime
from pathlib import Path

import pyarrow as pa
from pyarrow import feather, parquet

HERE = Path(__file__).parent


def types() -> pa.Table:
    message = pa.struct([("role", pa.dictionary(pa.int8(), pa.string())), ("weight", pa.float32())])
    return pa.table(
        {
            "large": pa.array(['é "q"\n\x01', None], pa.large_string()),
            "view": pa.array(["longer than twelve bytes", ""], pa.string_view()),
            "bytes": pa.array([b"old writers", None], pa.binary()),
            "kind": pa.array(["a", "b"]).dictionary_encode(),
            "messages": pa.array(
                [[{"role": "user"}, {"role": "assistant", "weight": 0.0}], []], pa.large_list(message)
            ),
            "map": pa.array([[("k", 1), ("none", None)], []], pa.map_(pa.string(), pa.int64())),
            "pair": pa.array([[1, 2], [3, 255]], pa.list_(pa.uint8(), 2)),
            "json": pa.array(['{\r\n "x": [1, "y"]}', None], pa.json_()),
            "flag": pa.array([True, False]),
            "real": pa.array([0.25, float("nan")]),
            "day": pa.array([datetime.date(2020, 2, 29), None]),
            "nothing": pa.nulls(2),
        }
    )


def main() -> None:
    parquet.write_table(types(), HERE / "types.parquet", row_group_size=1, write_statistics=False)
    feather.write_feather(types(), HERE / "types.feather", compression="zstd")
    texts = pa.table({"text": pa.array([b"first", b"caf\xe9", b"third"])})
    parquet.write_table(
        texts, HERE / "latin-1.parquet", compression="none", write_page_checksum=True, write_statistics=False
    )


if __name__ == "__main__":
    main()
