"""Files, with a module for each format; and the models of other libraries."""

from tractax.io.libraries.agrum import from_pyagrum, to_pyagrum
from tractax.io.libraries.graphs import from_networkx, to_networkx
from tractax.io.libraries.pgm import from_pgmpy, to_pgmpy

__all__ = ["from_networkx", "from_pgmpy", "from_pyagrum", "to_networkx", "to_pgmpy", "to_pyagrum"]
