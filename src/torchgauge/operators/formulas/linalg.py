"""Factorizations and solvers.

FLOPs are the usual leading terms. Slowdowns were measured with MKL on one thread; launches are assumed.
"""

import math

from torchgauge.operators.formulas.calls import short_name, total_bytes, written
from torchgauge.operators.table import Class, prices
from torchgauge.operators.work import Work
from torchgauge.records.oplog import Call, TensorSpec


def _factorization(
    call: Call, matrix: TensorSpec, flops: float, slowdown: float, launches: float, copies: int = 0
) -> Work:
    """`flops` and `slowdown`, against a product of as many, are per matrix, and `launches` per column."""
    count, side = math.prod(matrix.shape[:-2]), min(matrix.shape[-2:])
    flops *= count * (4 if "complex" in matrix.dtype else 1)
    # Blocked algorithms need large matrices to reach their rate. GPUs have one kernel for many small ones.
    effort = flops * slowdown * (1 + 256 / max(side, 4))
    batched = side <= 32 or launches < 1
    kernels = 2 + math.ceil(launches * side * (1 if batched else count))
    return Work(
        "declared", flops, total_bytes(call.inputs), written(call, matrix.nbytes), matrix.dtype, effort,
        "factorization", kernels=kernels, scratch_bytes=copies * matrix.nbytes,
    )  # fmt: skip


def _sides(matrix: TensorSpec) -> tuple[int, int]:
    return max(matrix.shape[-2:]), min(matrix.shape[-2:])


@prices(Class.MATMUL, "linalg_cholesky_ex cholesky cholesky_inverse linalg_ldl_factor_ex")
def cholesky(call: Call) -> Work:
    matrix = call.args[0]
    return _factorization(
        call, matrix, matrix.shape[-1] ** 3 / 3 * (1 + ("inverse" in call.name)), 2.2, 1 / 8
    )


@prices(
    Class.MATMUL, "linalg_lu_factor_ex linalg_lu _linalg_det _linalg_slogdet linalg_inv_ex _linalg_solve_ex"
)
def lu(call: Call) -> Work:
    matrix = call.args[0]
    long, short = _sides(matrix)
    flops = long * short**2 - short**3 / 3
    if "inv" in call.name:
        flops += 2 * short**3
    elif "solve" in call.name:
        flops += 2 * short * call.args[1].numel / math.prod(matrix.shape[:-2])
    return _factorization(call, matrix, flops, 2.1, 1 / 2, "inv" in call.name)


# name -> where its schema has the factor and the right side, and how many triangles it solves with
_SOLVERS = {
    "linalg_solve_triangular": (0, 1, 1), "triangular_solve": (1, 0, 1), "cholesky_solve": (1, 0, 2),
    "linalg_lu_solve": (0, 2, 2), "linalg_ldl_solve": (0, 2, 2),
}  # fmt: skip


@prices(Class.MATMUL, " ".join(_SOLVERS))
def substitution(call: Call) -> Work:
    factor_at, right_at, triangles = _SOLVERS[short_name(call)]
    factor, right = call.args[factor_at], call.outputs[0] if call.outputs else call.args[right_at]
    flops = triangles * factor.shape[-1] * right.numel / math.prod(factor.shape[:-2])
    return _factorization(call, factor, flops, 1.5, 1 / 32)


@prices(Class.MATMUL, "linalg_qr geqrf linalg_householder_product ormqr linalg_lstsq")
def householder(call: Call) -> Work:
    matrix, name = call.args[0], short_name(call)
    long, short = _sides(matrix)
    flops = 2 * long * short**2 - 2 * short**3 / 3
    if name == "linalg_qr":
        flops += {"r": 0, "complete": 4 * long * short * (long - short) + 4 * short**3 / 3}.get(
            call.arg(1), flops
        )
    elif name in ("ormqr", "linalg_lstsq"):
        other = call.args[2 if name == "ormqr" else 1]
        flops = flops * (name != "ormqr") + 4 * short * other.numel / math.prod(matrix.shape[:-2])
    return _factorization(call, matrix, flops, 1.6, 1.5, name == "linalg_lstsq")


@prices(Class.MATMUL, "_linalg_svd linalg_polar")
def singular_values(call: Call) -> Work:
    matrix, full, vectors = call.args[0], call.arg(1, False), call.arg(2, True)
    long, short = _sides(matrix)
    if not vectors:
        return _factorization(call, matrix, 4 * long * short**2 - 4 * short**3 / 3, 1.2, 8, 1)
    flops = 4 * long * short * (long if full else short) + 2 * long * short**2 + 15 * short**3
    return _factorization(call, matrix, flops, 0.95, 10, 4)


@prices(
    Class.MATMUL,
    "_linalg_eigh linalg_matrix_sqrth linalg_eig _linalg_eigvals linalg_eigvals linalg_matrix_exp",
)
def eigenvalues(call: Call) -> Work:
    matrix, name = call.args[0], short_name(call)
    cube = matrix.shape[-1] ** 3
    if name == "linalg_matrix_exp":
        return _factorization(call, matrix, 16 * cube, 0.75, 1 / 16, 10)
    if name in ("_linalg_eigh", "linalg_matrix_sqrth"):
        vectors = call.arg(2, True)
        return _factorization(
            call, matrix, (9 if vectors else 4 / 3) * cube, 0.9 if vectors else 1.6, 3, 2 * vectors
        )
    return _factorization(call, matrix, (25 if name == "linalg_eig" else 10) * cube, 2, 30, 2)
