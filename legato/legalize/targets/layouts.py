"""Transposes that an engine may take for a mere change of layout.

MNN keeps images with their channels packed. It merges a Transpose next to such an image with the
packing, and recognizes channels-first and channels-last by their sizes alone. So it mistakes the
transposition of one sample as a matrix of [area, channels], where [channels, area] would be right.
"""

from legato.ir import Dim, Node, Tensor, dims, traits

# The ops that read and write packed images.
PACKING = (
    "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "GlobalAveragePool",
    "GlobalMaxPool", "GridSample", "InstanceNormalization", "LRN", "LpPool", "MaxPool", "Resize",
)  # fmt: skip
_IN_ORDER = traits.RESHAPES | {"Flatten", "Identity"}
_ENDS_PACKING = traits.RESHAPES | traits.MATRIX_PRODUCTS | {"Flatten", "Transpose"}


def _may_be_packed(image: Tensor) -> bool:
    rank, waiting, seen = image.rank, [image], set()
    while waiting:
        x = waiting.pop()
        if x in seen or x.node is None or x.node.op in _ENDS_PACKING:
            continue
        if x.node.op in PACKING:
            return True
        seen.add(x)
        waiting += (y for y in x.node.reads() if len(y.known_shape or ()) == rank)
    return False


def _may_equal(a: Dim, b: Dim) -> bool:
    return a == b or not dims.is_static((a, b))


def _matrix(transpose: Node, image: Tensor) -> tuple[Dim, Dim] | None:
    """The rows and columns of the matrix that it transposes, if the image is one sample."""
    shape, batch = list(transpose.inputs[0].known_shape or ()), image.shape[0]
    if not _may_equal(batch, 1):
        return None
    if batch in shape:
        shape[shape.index(batch)] = 1
    perm = transpose.attrs.get("perm") or range(len(shape))[::-1]
    order = [axis for axis in perm if shape and shape[axis] != 1]
    cut = order.index(min(order)) if order else 0
    if not cut or order[cut:] + order[:cut] != sorted(order):
        return None
    return dims.product(shape[: order[0]]), dims.product(shape[order[0] :])


def _is_image(x: Tensor) -> bool:
    return len(x.known_shape or ()) > 2


def resembles_unpacking(transpose: Node) -> bool:
    """Whether it brings as many elements to the front as a packed operand has channels."""
    image = transpose.inputs[0].behind(_IN_ORDER)
    while image.node and image.node.op in traits.ALL_ELEMENTWISE and len(image.node.inputs) == 1:
        image = image.node.inputs[0].behind(_IN_ORDER)
    if not _is_image(image) or (matrix := _matrix(transpose, image)) is None:
        return False
    (rows, columns), channels = matrix, image.shape[1]
    return rows != channels and _may_equal(columns, channels) and _may_be_packed(image)


def resembles_packing(node: Node) -> bool:
    """Whether a Transpose has moved as many elements to the back as the operand has channels."""
    image = node.inputs[0]
    transpose = image.behind(_IN_ORDER).made_by("Transpose")
    if transpose is None or not _is_image(image) or (matrix := _matrix(transpose, image)) is None:
        return False
    (rows, columns), channels = matrix, image.shape[1]
    return columns != channels and _may_equal(rows, channels)
