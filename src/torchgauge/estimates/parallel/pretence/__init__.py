"""Running code as one rank, on torch's fake process group. These modules run inside a capture."""
