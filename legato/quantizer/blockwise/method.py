"""The method that stores the matrices of linear layers in 4 bits, and tied tables in 8."""

import functools
from dataclasses import replace

import numpy as np

from legato.errors import UnsupportedError
from legato.ir import Tensor
from legato.messages import some
from legato.quantizer.blockwise.fitting import Fitter, pieces, table_factors
from legato.quantizer.blockwise.grids import BlockCodes
from legato.quantizer.blockwise.matrices import Matrix, matrices
from legato.quantizer.blockwise.spellings import Spelling, spelling_for
from legato.quantizer.options import BLOCK_SIZE
from legato.quantizer.rewrite import Draft, Rewrite
from legato.runtime.weights import release


def four_bit_weights(job: Rewrite) -> None:
    found = matrices(job.module.graph)
    block_size = job.options.block_size or BLOCK_SIZE
    spelled = functools.cache(functools.partial(spelling_for, job.module, job.target))
    spellings = [spelled(each.rows.shape, block_size, bool(each.lookups)) for each in found]
    _require_four_bits(job, found, spellings)
    fitter, unfitted = Fitter(job), []
    for matrix, spelling in job.progress.track(list(zip(found, spellings)), "quantizing weights"):
        if not all(map(job.is_open, matrix.readers)):
            job.leave(matrix.readers)  # or it would be stored twice
        elif spelling is not None and _can_be_fitted(job, matrix):
            _fit(job, fitter, matrix, spelling)
        elif spelling is not None and matrix.lookups and _has_samples(job, matrix):
            _round_with_factors(job, matrix, spelling)
        elif spelling is not None:
            _round(job, matrix, spelling)
            unfitted += [] if matrix.lookups else [node.origin for node in matrix.products]
        release(matrix.rows)
    if job.samples is None:
        job.notes.append("each weight was rounded alone; with --data the error would be smaller")
    elif unfitted:
        why = "since they share a weight, lie within If or Loop, or got no finite rows"
        job.notes.append(f"rounded without the samples, {why}: {some(unfitted)}")


def _require_four_bits(job: Rewrite, found: list[Matrix], spellings: list[Spelling | None]) -> None:
    of_layers = [spelling for each, spelling in zip(found, spellings) if not each.lookups]
    if not of_layers:
        raise UnsupportedError(
            "--weights int4 is for MatMul and Gemm with a matrix of their own, of at least 16 by "
            "16, and it has none; use --weights int8"
        )
    if not any(of_layers):
        raise UnsupportedError(
            f"target '{job.target.name}' takes these matrices neither in MatMulNBits nor in a "
            "DequantizeLinear of 4-bit blocks; use --weights int8"
        )


def _can_be_fitted(job: Rewrite, matrix: Matrix) -> bool:
    """A fit suits only one reader. An expert may get no rows, and one NaN would spoil it all."""
    if len(matrix.readers) > 1 or not _has_samples(job, matrix):
        return False
    batches = job.vectors(job.exact, matrix.products[0].inputs[0])
    are_finite = [np.isfinite(rows).all() for rows in batches if rows.size]
    return bool(are_finite) and all(are_finite)


def _has_samples(job: Rewrite, matrix: Matrix) -> bool:
    """They reach only the main graph."""
    return job.samples is not None and set(matrix.products) <= set(job.module.graph.nodes)


def _fit(job: Rewrite, fitter: Fitter, matrix: Matrix, spelling: Spelling) -> None:
    (node,) = matrix.products
    codes, factors = fitter.fitted(node, matrix.rows, spelling.levels)
    draft, name = Draft(node), matrix.name
    x = draft.op("Mul", node.inputs[0], draft.stored(factors, name and f"{name}_factors"))
    spelling.stored(codes, spelling.levels, name).multiply(draft, node, x)
    job.replace([node], draft)


def _round_with_factors(job: Rewrite, table: Matrix, spelling: Spelling) -> None:
    """Its columns are divided by factors, which its products and lookups multiply by again."""
    rows, levels, name = table.rows, spelling.levels, table.name
    factors = table_factors(job, table.products, rows)
    codes = BlockCodes.joined([levels.rounded(rows[part] / factors) for part in pieces(rows)])
    stored = spelling.stored(codes, levels, name)
    shared = Draft.stored(factors, name and f"{name}_factors")
    for node in table.readers:
        draft = Draft(node)
        if node in table.lookups:
            lookup = replace(node, outputs=(Tensor(),))
            stored.look_up(draft, lookup)
            draft.op("Mul", lookup.output, shared, into=node.output)
        else:
            stored.multiply(draft, node, draft.op("Mul", node.inputs[0], shared))
        job.replace([node], draft)


def _round(job: Rewrite, matrix: Matrix, spelling: Spelling) -> None:
    rows, levels = matrix.rows, spelling.levels
    codes = BlockCodes.joined([levels.rounded(rows[part]) for part in pieces(rows)])
    stored = spelling.stored(codes, levels, matrix.name)
    for node in matrix.readers:
        draft = Draft(node)
        if node in matrix.lookups:
            stored.look_up(draft, node)
        else:
            stored.multiply(draft, node, node.inputs[0])
        job.replace([node], draft)
