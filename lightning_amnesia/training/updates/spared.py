"""The directions of each weight matrix that retained samples use most, and that an update should leave alone.

With G the gradient of a retained batch's margins, they are the leading eigenvectors of the sums of G Gᵀ and of Gᵀ G.
That needs only `.grad`, so it serves any kind of layer. Those sums are never formed: each is sketched by its product
with a few random vectors (a Nyström sketch). All of this stays on the host, and visits the device a tensor at a time.
"""

from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor

from lightning_amnesia import defaults
from lightning_amnesia.evaluation.scorer import Gradients
from lightning_amnesia.training.passes import Group, Passes

_SMALL_SKETCH = 1 << 18  # values that any sketch may have
_LARGE_SKETCH = 1 / 4  # of the trained parameters: the most for a long side, such as a table's rows
_SHIFT = 1e-6  # of the trace; it keeps the sketch positive definite in float32


class _Side:
    """Sketches the sum of M Mᵀ over matrices M, and then damps the directions in which that sum is large."""

    def __init__(self, vectors: Tensor) -> None:
        self.vectors, self.sketch, self.trace = vectors, torch.zeros_like(vectors), 0.0

    def add(self, matrix: Tensor, squares: float) -> None:
        is_exact = self.vectors.shape[0] == self.vectors.shape[1]  # the vectors are then the identity
        self.sketch += (matrix @ (matrix.T if is_exact else matrix.T @ self.vectors.to(matrix.device))).cpu()
        self.trace += squares

    def basis(self) -> Tensor:
        """Return B such that I − B Bᵀ shrinks a direction of eigenvalue λ by d / (λ + d), where d is the damping."""
        if not self.trace > 0:
            return self.sketch[:, :0]
        vectors = self.vectors.double()
        sketch = self.sketch.double() / self.trace + _SHIFT * vectors
        core = sketch.T @ (sketch + defaults.DAMPING / len(vectors) * vectors)
        factor = torch.linalg.cholesky((core + core.T) / 2)
        return torch.linalg.solve_triangular(factor.T, sketch, upper=True, left=False).float()


class SparedDirections:
    """Takes out of an update what would move the retained samples."""

    def __init__(self, passes: Passes, retained: Iterable[Group], tick: Callable[[], object]) -> None:
        trained, generator = passes.trained, torch.Generator().manual_seed(0)
        most = max(_SMALL_SKETCH, int(_LARGE_SKETCH * sum(each.numel() for each in trained.values())))

        @cache
        def vectors(length: int) -> Tensor:
            rank = max(1, min(defaults.RANK, most // length))
            return torch.eye(length) if rank >= length else torch.randn(length, rank, generator=generator)

        def signs(margins: Tensor) -> Tensor:
            """Random signs keep the samples' gradients from adding up."""
            return torch.randint(2, margins.shape, generator=generator) * 2.0 - 1

        shapes = {name: _as_matrix(each).shape for name, each in trained.items()}
        sides = {name: [_Side(vectors(length)) for length in shape] for name, shape in shapes.items()}
        for group in retained:
            gradients: Gradients = {}
            for held in group:
                passes.scorer.add_margin_gradients(held, signs, gradients)
            for name in sides.keys() & gradients.keys():
                matrix = _as_matrix(gradients.pop(name))
                squares = float(torch.linalg.vector_norm(matrix)) ** 2
                sides[name][0].add(matrix, squares)
                sides[name][1].add(matrix.T, squares)
            tick()
        self._bases = {name: [side.basis() for side in sides.pop(name)] for name in list(sides)}

    def spare(self, update: Gradients) -> Gradients:
        """Return the update with the retained samples' directions damped. Its tensors may be changed in place."""
        spared = {}
        for name in (name for name in self._bases if name in update):
            matrix = _as_matrix(update[name].float().contiguous())
            left, right = (basis.to(matrix.device) for basis in self._bases[name])
            matrix.addmm_(left, left.T @ matrix, alpha=-1)
            matrix.addmm_(matrix @ right, right.T, alpha=-1)
            spared[name] = matrix.view(update[name].shape)
        return spared

    def on_used_inputs(self, name: str, weight: Tensor) -> Tensor:
        """Return the part of a weight matrix that acts on inputs which retained samples have."""
        used = self._bases[name][1]
        return (_as_matrix(weight) @ used @ used.T).view(weight.shape)


def _as_matrix(tensor: Tensor) -> Tensor:
    """A bias or a norm's weight counts as a matrix of one row."""
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(1, -1)
