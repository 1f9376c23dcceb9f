"""Ingesting and labelling a source partition by partition, on Dask workers."""
