"""Result chunks, and the directory of Parquet files that stores them."""
