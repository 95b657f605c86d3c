"""The table formats, whose logs say which of a folder's files are data. A folder without a log is plain parquet."""

from headrace.lake.formats import base, delta, hudi, iceberg, spark_stream

FORMATS: tuple[base.TableFormat, ...] = (delta.Delta(), spark_stream.SparkStream(), hudi.Hudi(), iceberg.Iceberg())
