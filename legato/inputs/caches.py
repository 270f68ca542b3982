"""The layout of a decoder's cache of keys or values."""

from collections.abc import Iterator, Sequence

from legato.errors import InputError
from legato.ir import Dim, Node, Tensor

GROUPED_ATTENTION = "com.microsoft::GroupQueryAttention"


def past_axis(cache: Tensor) -> int:
    """The axis of the tokens: the last but one, unless only another has "past" in its name."""
    usual = cache.rank - 2
    named = [axis for axis in range(1, cache.rank) if "past" in str(cache.shape[axis])]
    return named[0] if named and usual not in named else usual


def empty_shape(cache: Tensor, readers: Sequence[Node], samples: int) -> list[int]:
    """The shape of a cache that holds no tokens yet."""
    if cache.rank < 3:
        raise InputError(f"cannot make an empty cache of '{cache.name}'; use an .npz")
    past, last = past_axis(cache), cache.rank - 1
    head = last - 1 if past == last else last  # keys may be stored transposed
    width = next((n for n in _widths(cache, head, readers) if isinstance(n, int)), None)
    if width is None:
        remedy = f"give it with `legato convert --dim {cache.shape[head]}=N`"
        raise InputError(f"the width of a head in the cache '{cache.name}' is not known; {remedy}")
    free = {past: 0, head: width}
    return [n if isinstance(n, int) else free.get(i, samples) for i, n in enumerate(cache.shape)]


def _widths(cache: Tensor, axis: int, readers: Sequence[Node]) -> Iterator[Dim]:
    """The width of a head, as it is declared and as each reader needs it."""
    yield cache.shape[axis]
    for node in readers:
        if node.op == GROUPED_ATTENTION and node.inputs[0].known_shape:
            yield grouped_width(node, node.inputs[0].shape[-1])
        elif node.op == "Concat":
            yield from (x.shape[axis] for x in node.inputs if x.known_shape)


def grouped_width(attention: Node, query_width: Dim) -> Dim:
    """Grouped attention's cache is as wide as a head, or half that at two values to a byte."""
    heads = attention.attrs["num_heads"]
    if attention.input(1) is None:  # the keys and values are packed with the query
        heads += 2 * attention.attrs["kv_num_heads"]
    to_a_byte = 2 if attention.attrs.get("kv_cache_bit_width") == 4 else 1
    return query_width // (heads * to_a_byte)
