"""Trains a small character-level transformer with DDP on the Python language reference.

This is an ordinary torchrun script: it knows nothing of batchgang. The text ships with Python.
"""

import argparse
import math
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.nn  # if torch imports it later, it keeps the process group alive
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

CONTEXT = 32
WIDTH = 64
BATCH = 32
PEAK_LEARNING_RATE = 1e-2
REPORTS = 10


class LanguageModel(nn.Module):
    def __init__(self, alphabet_size: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet_size, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, alphabet_size))

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        future = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        hidden = self.characters(tokens) + self.positions.weight[:length]
        for layer in self.layers:
            hidden = layer(hidden, future, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits


def load_text() -> str:
    words = " ".join(topics[name] for name in sorted(topics)).split()
    # Table rules and underlines would be easy to predict and dull to read.
    return " ".join(word for word in words if any(map(str.isalnum, word)))


def loss_on_random_batch(model: nn.Module, tokens: Tensor, size: int = BATCH) -> Tensor:
    starts = torch.randint(len(tokens) - CONTEXT, (size, 1))
    windows = tokens[starts + torch.arange(CONTEXT + 1)]
    logits = model(windows[:, :-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def mean_over_ranks(value: Tensor) -> float:
    total = value.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def train(model: nn.Module, shard: Tensor, steps: int) -> None:
    replica = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(replica.parameters())
    for step in range(1, steps + 1):
        warm_up, decay = min(step / 20, 1), (1 + math.cos(math.pi * (step - 1) / steps)) / 2
        optimizer.param_groups[0]["lr"] = PEAK_LEARNING_RATE * warm_up * decay
        loss = loss_on_random_batch(replica, shard)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        if step in (1, steps) or step % max(steps // REPORTS, 1) == 0:
            say(f"step {step:>{len(str(steps))}}/{steps}  loss {mean_over_ranks(loss):.3f}")


def weights_agree(model: nn.Module) -> bool:
    own = nn.utils.parameters_to_vector(model.parameters()).detach()
    first = own.clone()
    dist.broadcast(first, 0)
    return mean_over_ranks((own != first).any().float()) == 0


def continue_text(model: nn.Module, prompt: str, alphabet: list[str], device: str) -> str:
    tokens = [alphabet.index(character) for character in prompt]
    for _ in range(60):
        logits = model(torch.tensor([tokens[-CONTEXT:]], device=device))[0, -1]
        tokens.append(int(torch.multinomial((logits / 0.5).softmax(0), 1)))
    return "".join(alphabet[token] for token in tokens)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps

    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    if device != "cpu":
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)  # DDP copies rank 0's weights to the others

    text = load_text()
    alphabet = sorted(set(text))
    numbers = {character: number for number, character in enumerate(alphabet)}
    tokens = torch.tensor([numbers[character] for character in text], device=device)
    shard = tokens.tensor_split(world_size)[rank]
    model = LanguageModel(len(alphabet)).to(device)
    size = sum(parameter.numel() for parameter in model.parameters())
    say(f"a transformer of {size:,} parameters learns the Python language reference")
    print(f"training on {len(shard):,} of {len(text):,} characters ({device})")

    train(model, shard, steps)
    if not weights_agree(model):
        raise RuntimeError("the ranks ended with different weights")
    say("every rank has the same weights")
    with torch.no_grad():
        say(f"sample: {continue_text(model, 'The function ', alphabet, device)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
