"""From parquet to batches. Knows neither Torch nor Hydra."""
