"""Reading tables as people save them: CSV, Excel and Parquet."""
