"""Functions of arrays that keep their digits in float32. They know nothing of families."""
