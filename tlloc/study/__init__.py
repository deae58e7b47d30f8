"""Runs every analysis of the paper, and the controls, for any models and benchmarks.

1. `config` validates the configuration, `stimuli` reads the benchmarks, and `plan` builds `tasks` from both.
2. `execute` runs the tasks missing from the `store` with a `task_runner`, locally or on Dask workers.
3. `stored_results` loads the stored parts, and `findings` summarizes them with `tlloc.aggregate`.
4. `report` writes the HTML page and the tables.
"""
