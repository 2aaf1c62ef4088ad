"""Linear statistics of labelled rows, on their own device."""

import torch
import torch.nn.functional as F
from torch import Tensor

_RIDGE = 0.5


def class_sums(rows: Tensor, labels: Tensor, classes: int) -> Tensor:
    # A product, since index_add_ sums in a different order each time on a GPU.
    return F.one_hot(labels, classes).to(rows.dtype).T @ rows


def class_means(rows: Tensor, labels: Tensor, classes: int) -> Tensor:
    return class_sums(rows, labels, classes) / labels.bincount(minlength=classes).clamp(min=1)[:, None]


def balancing(labels: Tensor) -> Tensor:
    """A weight for each row, 1 on average, with which every class counts alike."""
    counts = labels.bincount()
    return len(labels) / counts.count_nonzero() / counts[labels]


def fit_probe(rows: Tensor, labels: Tensor, classes: int, c: float, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Logistic regression with scikit-learn's C and sample weights. Returns the weight [D, classes] and bias."""
    weight, bias = rows.new_zeros(rows.shape[1], classes), rows.new_zeros(classes)
    optimizer = torch.optim.LBFGS(
        [weight.requires_grad_(), bias.requires_grad_()], max_iter=60, history_size=10, line_search_fn="strong_wolfe"
    )
    # The bias is a weight on a constant of the features' own size, which keeps the problem well conditioned.
    constant = rows.shape[1] ** -0.5 * 4

    def loss() -> Tensor:
        optimizer.zero_grad()
        fit = F.cross_entropy(torch.addmm(bias * constant, rows, weight), labels, reduction="none") @ weights.to(rows)
        total = fit + weight.square().sum() / (2 * c)
        total.backward()
        return total

    with torch.enable_grad():
        optimizer.step(loss)
    return weight.detach(), bias.detach() * constant


def ridge_answers(rows: Tensor, labels: Tensor, classes: int, others: Tensor | None = None) -> Tensor:
    """[N, classes]: what class-balanced ridge regression on all other rows makes of each, or of its row in `others`.

    The truth is one-hot. Leaving a row out takes no new fit.
    """
    weights, truth = balancing(labels).to(rows)[:, None], F.one_hot(labels, classes).to(rows)
    centre = (rows * weights).mean(0)
    spread = (rows - centre).square().sum(1).mean().sqrt().clamp(min=1e-9)
    rows, others = (
        F.pad((part - centre) / spread, (0, 1), value=1) for part in (rows, rows if others is None else others)
    )
    solved = torch.linalg.solve(rows.T @ (rows * weights) + _RIDGE * torch.eye(rows.shape[1]).to(rows), rows.T).T
    fit = solved.T @ (truth * weights)
    own, cross = (weights * (solved * part).sum(1, keepdim=True) for part in (rows, others))
    return others @ fit - cross * (truth - rows @ fit) / (1 - own).clamp(min=1e-3)


def mean_class_accuracy(answers: Tensor, labels: Tensor) -> float:
    return float(((answers == labels) * balancing(labels)).mean())


def whitener(scatter: Tensor, shrinkage: float) -> Tensor:
    """The symmetric matrix that turns this scatter, once shrunk, into a sphere of about the same size."""
    variances, axes = torch.linalg.eigh(scatter.double())
    shrunk = (1 - shrinkage) * variances / variances.mean().clamp(min=1e-12) + shrinkage
    return ((axes * shrunk.rsqrt()) @ axes.T).to(scatter.dtype)
