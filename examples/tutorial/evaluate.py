"""Scores a saved model on fresh data. Usage: evaluate.py MODEL_FILE"""

import sys

import torch

model = torch.nn.Linear(8, 1)
model.load_state_dict(torch.load(sys.argv[1]))
inputs = torch.randn(1000, 8, generator=torch.Generator().manual_seed(1000))
error = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
print(f"test error {error.item():.4f}")
