"""Converting folders of images, COCO JSON, CSV and JSON Lines into partitioned parquet."""
