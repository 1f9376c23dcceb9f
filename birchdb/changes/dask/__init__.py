"""Sources whose partitions are read by Dask workers."""
