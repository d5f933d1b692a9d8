"""The losses written straight from their definitions, dense and in float64. They share no code with the package."""

import torch


def entropy(p):
    return -(p * torch.where(p > 0, p, 1).log()).sum(-1)


def cols(x):
    return torch.stack([column / column.norm() if column.any() else column * 0 for column in x.T], 1)


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)


def cross_correlation(a, b):
    return ((cols(a).T @ cols(b) - torch.eye(a.shape[1])) ** 2).sum() / a.shape[1]


def instance_correlation(z_strong, z_neighbors, bank, temperature=0.1, off_diagonal=30):
    a, d = (cols((unit(z) @ unit(bank).T / temperature).softmax(1)) for z in (z_strong, z_neighbors))
    c = a.T @ d
    off = c[~torch.eye(len(c), dtype=torch.bool)]
    return ((1 - c.diagonal()) ** 2).mean() + (off_diagonal * (off**2).mean() if len(off) else 0)


def mcc(logits, temperature=2.5, weighted=True):
    p = (logits / temperature).softmax(1)
    w = 1 + torch.exp(-entropy(p.detach())) if weighted else torch.ones(len(p), dtype=p.dtype)
    c = p.T @ torch.diag(w) @ p
    c = c / c.sum(1, keepdim=True)
    return (c.sum() - c.trace()) / len(c)


def leco(weak, strong, temperature=2.5):
    c = 1 - ((weak.detach() / temperature).softmax(1) ** 2).sum(1)
    return ((c < c.mean()) * ((weak.softmax(1) - strong.softmax(1)) ** 2).sum(1)).mean()


def shot_labels(z, p):
    z, weights = z.double(), p.double()
    for _ in range(2):
        centres = {k: weights[:, k] @ z / weights[:, k].sum() for k in range(p.shape[1]) if weights[:, k].any()}
        labels = torch.tensor([max(centres, key=lambda k: row @ centres[k] / centres[k].norm()) for row in z])
        weights = torch.eye(p.shape[1]).double()[labels]
    return labels
