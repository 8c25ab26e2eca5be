"""The saved types, one module per kind of result, and the files that hold them."""
