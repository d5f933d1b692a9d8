"""The fused losses in a loop of your own, here on points around three centres."""

import torch
from torch.nn.functional import cross_entropy

from fastuda.losses import leco, mcc

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
centres, shift = 2 * torch.randn(3, 16, device=device), torch.randn(16, device=device)
model = torch.nn.Linear(16, 3).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for _ in range(200):
    labels, hidden_labels = torch.randint(3, (2, 32), device=device)
    source = centres[labels] + torch.randn(32, 16, device=device)
    weak = centres[hidden_labels] + shift + torch.randn(32, 16, device=device)
    strong = weak + torch.randn_like(weak)

    weak_logits = model(weak)
    loss = cross_entropy(model(source), labels) + mcc(weak_logits) + 3.5 * leco(weak_logits.detach(), model(strong))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"Target accuracy: {(model(weak).argmax(1) == hidden_labels).float().mean():.0%}")
