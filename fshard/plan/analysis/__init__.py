"""Facts about a graph: data flow, uses of weights, memory and cost."""
