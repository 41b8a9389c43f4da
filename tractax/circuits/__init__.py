"""Writing circuits, and making new ones from them. `tx.compile` and `tx.learning` make the rest."""

from tractax.circuits.algebra.formulas import Count, Formula, Is
from tractax.circuits.algebra.mixture import mixture
from tractax.circuits.algebra.product import compatible, product
from tractax.circuits.algebra.rewriting import normalise, smooth
from tractax.circuits.algebra.tally import of_formula, restrict
from tractax.circuits.builder import Indicator, Leaf, Product, Sum, build

__all__ = [
    "Count",
    "Formula",
    "Indicator",
    "Is",
    "Leaf",
    "Product",
    "Sum",
    "build",
    "compatible",
    "mixture",
    "normalise",
    "of_formula",
    "product",
    "restrict",
    "smooth",
]
