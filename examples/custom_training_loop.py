"""Train an encoder and a head with ``MadaLoss`` in a plain PyTorch loop."""

import torch
from torch import nn

from mada import MadaLoss

STEP_COUNT, BATCH_SIZE, CLASS_COUNT, FEATURE_DIM = 200, 50, 4, 32

torch.manual_seed(0)
class_means, domain_offset = torch.randn(CLASS_COUNT, 16), 0.8 * torch.randn(16)
source_labels = torch.arange(CLASS_COUNT).repeat(100)
target_labels = torch.arange(CLASS_COUNT).repeat_interleave(torch.tensor([200, 120, 60, 20]))
source = class_means[source_labels] + 0.7 * torch.randn(400, 16)
target = class_means[target_labels] + 0.7 * torch.randn(400, 16) + domain_offset

encoder = nn.Sequential(nn.Linear(16, FEATURE_DIM), nn.ReLU())
head = nn.Linear(FEATURE_DIM, CLASS_COUNT)
criterion = MadaLoss(CLASS_COUNT, FEATURE_DIM, steps=STEP_COUNT, target_size=len(target))
optimizer = torch.optim.AdamW([*encoder.parameters(), *head.parameters(), *criterion.parameters()], lr=0.01)


def add_noise(inputs: torch.Tensor) -> torch.Tensor:
    return inputs + 0.3 * torch.randn_like(inputs)


epoch_count = STEP_COUNT * BATCH_SIZE // len(target)
for target_indices in torch.cat([torch.randperm(len(target)) for _ in range(epoch_count)]).split(BATCH_SIZE):
    source_indices = torch.randint(len(source), (BATCH_SIZE,))
    with torch.no_grad():  # The pseudo-labels come from the unaugmented view.
        clean_features = encoder(target[target_indices])
        clean_view = clean_features, head(clean_features)
    source_features = encoder(add_noise(source[source_indices]))
    target_features = encoder(add_noise(target[target_indices]))
    source_batch = source_features, head(source_features), source_labels[source_indices]
    target_batch = target_features, head(target_features)
    loss = criterion(*source_batch, *target_batch, clean=clean_view, rows=target_indices)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

accuracy = (head(encoder(target)).argmax(1) == target_labels).float().mean()
print(f"MadaLoss: accuracy {accuracy:.1%}")
