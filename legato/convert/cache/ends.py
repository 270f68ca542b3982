"""Which inputs and outputs of a decoder grow with its cache."""

from dataclasses import dataclass

from legato.errors import UnsupportedError
from legato.inputs.decoding import cache_outputs
from legato.inputs.tokens import TokenInputs, TokenRole, past_axis
from legato.ir import Dim, Graph, Tensor, dims


@dataclass(frozen=True)
class Cache:
    axis: int  # of the tokens
    present: str  # the output with its next value


@dataclass(frozen=True)
class DecoderEnds:
    """Inputs by name. `new` is one that has a row of new tokens for each sample."""

    new: str
    caches: dict[str, Cache]
    mask: str | None
    positions: str | None
    switch: str | None  # which tells a merged decoder whether it has a past

    @classmethod
    def of(cls, graph: Graph) -> "DecoderEnds":
        tokens = TokenInputs(graph)
        if tokens.cache is None or tokens.new is None:
            wanted = "a decoder with inputs such as 'input_ids' and 'past_key_values.0.key'"
            raise UnsupportedError(f"--cache-length needs {wanted}")
        own = [x for x in tokens.of_role(TokenRole.CACHE) if "encoder" not in str(x.name).lower()]
        axes = {str(x.name): axis for x in own if (axis := _open_axis(x, tokens.new)) is not None}
        if not axes:
            remedy = "give --cache-length a model whose cache grows, and no --dim for that axis"
            raise UnsupportedError(f"'{tokens.cache.name}' has a fixed length already; {remedy}")
        if tokens.mask is not None and len(tokens.mask.known_shape or ()) != 2:
            raise UnsupportedError(f"--cache-length needs '{tokens.mask.name}' to have rank 2")
        presents = cache_outputs(graph, list(axes))
        positions = [x for x in tokens.of_role(TokenRole.POSITIONS) if x.known_shape]
        is_alone = len(own) == len(tokens.of_role(TokenRole.CACHE))
        switches = tokens.of_role(TokenRole.SWITCH) if is_alone else []
        return cls(
            str(tokens.new.name),
            {name: Cache(axis, presents[name]) for name, axis in axes.items()},
            None if tokens.mask is None else tokens.mask.name,
            next((x.name for x in positions if x.rank == 2), None),
            next((x.name for x in switches), None),
        )

    def growing_axes(self) -> dict[str, int]:
        axes = {name: cache.axis for name, cache in self.caches.items()}
        return axes if self.mask is None else axes | {self.mask: 1}


def _open_axis(cache: Tensor, new: Tensor) -> int | None:
    """None for a state that does not grow, such as a convolution's."""
    if len(cache.known_shape or ()) < 3:
        return None

    def is_open(n: Dim) -> bool:
        return not isinstance(n, int) and dims.by_name(n) != dims.by_name(new.shape[0])

    axes = [axis for axis, n in enumerate(cache.shape) if axis and is_open(n)]
    if past_axis(cache) in axes:
        return past_axis(cache)
    is_width = axes == [cache.rank - 1] and "dim" in str(cache.shape[-1])
    return axes[0] if len(axes) == 1 and not is_width else None
