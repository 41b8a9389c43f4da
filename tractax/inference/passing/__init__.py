"""Message passing: `layout` arranges a graph, `messages` iterates, and `methods` answers."""
