"""Two tiny data-parallel trainings, with bugs that exit 0 and with noise that is harmless.

Both ranks are computed in one process, so a run of 100 steps takes about a second.
"""

import math
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

STEPS, RANKS, BATCH = 100, 2, 8
TASKS = ("language", "classes")
BUGS = (
    "learning rate 20% high",
    "a frozen block",
    "clipping on one rank",
    "gradients not reduced",
    "gradients not zeroed",
    "no weight decay",
    "both ranks get one batch",
    "schedule a step late",
)
OTHER_BUGS = ("beta2 0.999", "dropout off", "no clipping", "label smoothing", "a lost batch")
NOISES = ("another order of summing", "float64", "last bits of gradients", "bfloat16")
CORPUS = Path(__file__).resolve().parents[2] / "examples/gpt/corpus.txt"


class Language(nn.Module):
    """A transformer that predicts the next letter."""

    def __init__(self):
        super().__init__()
        self.text = torch.tensor(list(CORPUS.read_bytes())) % 128
        self.letters, self.places = nn.Embedding(128, 32), nn.Embedding(16, 32)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 2, 64, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(32, 128)

    def batch(self, chance):
        starts = torch.randint(len(self.text) - 17, (BATCH, 1), generator=chance)
        rows = self.text[starts + torch.arange(17)]
        return rows[:, :-1], rows[:, 1:]

    def forward(self, letters, keep):
        hidden = self.letters(letters) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(16, dtype=hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden * keep[:, None])


class Classes(nn.Module):
    """A network of ReLUs that learns the labels that a random one gives."""

    def __init__(self):
        super().__init__()
        self.teacher = torch.randn(16, 24), torch.randn(24, 10)
        self.blocks = nn.ModuleList([nn.Linear(16, 32), nn.Linear(32, 32), nn.Linear(32, 32)])
        self.head = nn.Linear(32, 10)

    def batch(self, chance):
        points = torch.randn(4 * BATCH, 16, generator=chance)
        return points, (torch.tanh(points @ self.teacher[0] / 4) @ self.teacher[1]).argmax(1)

    def forward(self, points, keep):
        hidden = points.to(self.head.weight.dtype)
        for block in self.blocks:
            hidden = block(hidden).relu()
        return self.head(hidden * keep)


def train(task, seed, change="", jitter=0.0, run=0):
    """The loss at each step, with a `change` from BUGS, OTHER_BUGS or NOISES.

    `jitter` makes the training noisy, as a GPU's atomic additions do: every gradient is off by
    about that fraction, differently in each `run`.
    """
    assert change in ("", *BUGS, *OTHER_BUGS, *NOISES), change
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    data, noise = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(1000 + run)
    model = {"language": Language, "classes": Classes}[task]()
    if change == "float64":
        model.double()
    if change == "a frozen block":
        model.blocks[1].requires_grad_(False)
    if change == "last bits of gradients":
        jitter = max(jitter, 1e-6)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(
        weights,
        betas=(0.9, 0.999 if change == "beta2 0.999" else 0.95),
        weight_decay=0 if change == "no weight decay" else 0.1,
    )
    losses = {}
    for step in range(1, STEPS + 1):
        batches = [_batch(model, data) for _ in range(RANKS)]
        if change == "both ranks get one batch":
            batches = batches[:1] * RANKS
        if change == "a lost batch" and step == 60:
            batches = [_batch(model, data) for _ in range(RANKS)]
        ranks = [_gradients(model, weights, batch, change) for batch in batches]
        losses[step] = sum(loss for loss, _ in ranks) / RANKS
        gradients = [gradient for _, gradient in ranks]
        if change == "clipping on one rank":
            gradients[0] = _clipped(gradients[0])
        total = gradients[0] if change == "gradients not reduced" else sum(gradients) / RANKS
        if jitter:
            total = total * (1 + jitter * torch.randn(len(total), generator=noise))
        if change == "gradients not zeroed" and step > 1:
            total = total + torch.cat([weight.grad.flatten() for weight in weights])
        if change not in ("clipping on one rank", "no clipping"):
            total = _clipped(total)
        for weight, part in zip(weights, total.split([w.numel() for w in weights]), strict=True):
            weight.grad = part.view_as(weight)
        rate = _rate(step - 1 if change == "schedule a step late" else step)
        optimizer.param_groups[0]["lr"] = rate * (1.2 if change == "learning rate 20% high" else 1)
        optimizer.step()
    return losses


def _rate(step):
    return 3e-3 * min(step / 10, 0.55 + 0.45 * math.cos(math.pi * step / STEPS))


def _clipped(gradient, most=0.5):
    return gradient * min(1, most / float(gradient.norm()))


def _batch(model, chance):
    """Inputs, labels and a dropout mask."""
    inputs, labels = model.batch(chance)
    return inputs, labels, (torch.rand(len(inputs), 32, generator=chance) > 0.1) / 0.9


def _gradients(model, weights, batch, change):
    if change == "another order of summing":
        batch = [part.flip(0) for part in batch]
    inputs, labels, keep = batch
    with torch.autocast("cpu", enabled=change == "bfloat16"):
        logits = model(inputs, torch.ones_like(keep) if change == "dropout off" else keep)
    loss = functional.cross_entropy(
        logits.flatten(0, -2).to(weights[0].dtype),
        labels.flatten(),
        label_smoothing=0.01 if change == "label smoothing" else 0,
    )
    return loss.item(), torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights)])
