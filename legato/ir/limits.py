"""How large a model may be."""

DEEPEST_NESTING = 32  # subgraphs and function calls within each other
MOST_INLINED_NODES = 2_000_000  # that a model's function calls stand for
MOST_RULE_NODES = 50_000  # that one node is lowered to
LARGEST_FOLDED = 2**30  # elements
LARGEST_TENSOR = 2**48  # elements, so that no offset in bytes overflows
