"""Rows for sequences, optionals and Scan."""

from legato.table.row import Within, floats, ints

X = floats("n", "k")


def on_three(op, nodes, *more, **options):
    """The nodes read a sequence `s` of three tensors."""
    return Within(op, f"s = SequenceConstruct(x0, x1, x2) {nodes}", X, X, X, *more, **options)


JOINED = "y0 = ConcatFromSequence <axis = 0> (t)"

ROWS = [
    on_three("ConcatFromSequence", "y0 = ConcatFromSequence <axis = -1, new_axis = 1> (s)"),
    on_three("SequenceAt", "y0 = SequenceAt(s, x3)", -2),
    on_three("SequenceAt", "y0 = SequenceAt(s, x3)", ints(low=-3), tag="at-run-time"),
    on_three("SequenceErase", f"t = SequenceErase(s, x3) {JOINED}", -2),
    on_three("SequenceInsert", f"t = SequenceInsert(s, x3, x4) {JOINED}", floats("m", "k"), -1),
    on_three("SequenceLength", "y0 = SequenceLength(s)"),
    on_three("SequenceMap", f"""
        t = SequenceMap(s, x3) <body = b (TYPE[n, k] p, TYPE[k] q) => (TYPE[n, k] r) {{
            r = Mul(p, q) }}>
        {JOINED}""", floats("k")),
    Within("SplitToSequence", f"t = SplitToSequence <axis = 1, keepdims = 0> (x0) {JOINED}",
           floats("n", 3, "k")),
    Within("OptionalGetElement", "y0 = OptionalGetElement(x0)", X,
           reference=lambda x: x),
    Within("OptionalHasElement", "y0 = OptionalHasElement(x0)", X),
    Within("Scan", """
        y0, y1 = Scan(x0, x1) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_output_directions = [1],
            body = b (TYPE[n] state, TYPE[n] x) => (TYPE[n] next, TYPE[n] out) {
                next = Identity(x) out = Identity(state) }>""",
           floats("n"), X, outputs=2, opset=18),
]  # fmt: skip
