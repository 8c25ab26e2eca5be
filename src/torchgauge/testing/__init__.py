"""The pytest plugin. pytest loads `plugin` in every run, so that imports nothing else until it is used."""
