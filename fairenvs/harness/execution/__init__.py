"""Play and score the jobs of a plan: in this process, in local workers, or on a Dask cluster."""
