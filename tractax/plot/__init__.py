"""Pictures of models and results. Graphs are drawn by Graphviz, and charts by Matplotlib."""

from tractax.plot import notebooks  # noqa: F401 (it registers displays)
from tractax.plot.charts import learning_curve, marginals
from tractax.plot.circuits import circuit
from tractax.plot.dot import Picture
from tractax.plot.graphs import factor_graph, network

__all__ = ["Picture", "circuit", "factor_graph", "learning_curve", "marginals", "network"]
