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

_SMALL_SKETCH = 1 << 18  # any sketch may have this many values
_LARGE_SKETCH = 1 / 4  # a long side's, such as a table's rows, may have this share of the trained parameters
_SHIFT = 1e-6  # of the trace; it keeps the sketch positive definite in float32


class _Side:
    """Sketches the sum of M Mᵀ over matrices M, and then damps the directions in which that sum is large."""

    def __init__(self, vectors: Tensor) -> None:
        self.vectors = vectors
        self.sketch = torch.zeros_like(vectors)
        self.trace = 0.0

    def add(self, matrix: Tensor, squares: float) -> None:
        """Add M Mᵀ to the sketch. `squares` is the sum of M's squared entries."""
        is_identity = self.vectors.shape[0] == self.vectors.shape[1]
        projected = matrix.T if is_identity else matrix.T @ self.vectors.to(matrix.device)
        self.sketch += (matrix @ projected).cpu()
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
    """Removes from an update the part that would change the retained samples' margins."""

    def __init__(self, passes: Passes, retained: Iterable[Group], tick: Callable[[], object]) -> None:
        """Find the directions from the `retained` groups. `tick` is called after each group."""
        trained = passes.trained
        generator = torch.Generator().manual_seed(0)
        most_values = max(_SMALL_SKETCH, int(_LARGE_SKETCH * sum(each.numel() for each in trained.values())))

        @cache
        def vectors(length: int) -> Tensor:
            """Return the random vectors for a side of this length, or the identity if that is no larger."""
            rank = max(1, min(defaults.RANK, most_values // length))
            return torch.eye(length) if rank >= length else torch.randn(length, rank, generator=generator)

        def signs(margins: Tensor) -> Tensor:
            """Return a random sign for each margin, which keeps the samples' gradients from adding up."""
            return torch.randint(2, margins.shape, generator=generator) * 2.0 - 1

        sides = {}
        for name, parameter in trained.items():
            rows, columns = _as_matrix(parameter).shape
            sides[name] = _Side(vectors(rows)), _Side(vectors(columns))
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
        # Each sketch is freed as soon as its basis is made.
        self._bases = {name: [side.basis() for side in sides.pop(name)] for name in list(sides)}

    def spare(self, update: Gradients) -> Gradients:
        """Return the update with the retained samples' directions damped. Its tensors may be changed in place."""
        spared = {}
        for name, bases in self._bases.items():
            if name not in update:
                continue
            matrix = _as_matrix(update[name].float().contiguous())
            left, right = (basis.to(matrix.device) for basis in bases)
            matrix.addmm_(left, left.T @ matrix, alpha=-1)
            matrix.addmm_(matrix @ right, right.T, alpha=-1)
            spared[name] = matrix.view(update[name].shape)
        return spared

    def on_used_inputs(self, name: str, weight: Tensor) -> Tensor:
        """Return the part of a weight matrix that acts on inputs which retained samples have."""
        _, used = self._bases[name]
        return (_as_matrix(weight) @ used @ used.T).view(weight.shape)


def _as_matrix(tensor: Tensor) -> Tensor:
    """Return the tensor with two dimensions. A bias or a norm's weight becomes one row."""
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(1, -1)
