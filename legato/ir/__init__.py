"""The graph, its symbolic dimensions, the primitives and the typed builder."""

from legato.ir.builder import Builder, Operand
from legato.ir.dims import Dim, Expr, Shape
from legato.ir.dtypes import Arrays, DType
from legato.ir.graph import Graph, Module, Node, Output, computed_from_inputs, needed, users
from legato.ir.tensor import Tensor
from legato.ir.window import Window
