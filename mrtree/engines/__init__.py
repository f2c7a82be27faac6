"""Where tasks run: in worker processes, in this process, or on a Dask cluster."""
