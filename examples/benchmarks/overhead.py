"""What recording adds to a fit's time: python -m examples.benchmarks.overhead

Parts are cached under --out, so an interrupted run resumes. Run it on a quiet machine. Only `lora` downloads anything.
"""

import argparse
import statistics
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset

from examples.benchmarks.timing import CloneAndPickle, clock, in_turns, noise, show
from examples.classifier import Classifier, cached, quieten, resnet18
from examples.datasets import Rows, batches
from lightning_amnesia import AmnesiacCallback, track
from lightning_amnesia.samples.reader import Reader
from lightning_amnesia.samples.source import loader_like

VARIANTS = {
    "plain": lambda folder: [],
    "every step": lambda folder: [AmnesiacCallback(folder / "store", keep="steps")],
    "snapshots": lambda folder: [AmnesiacCallback(folder / "store", keep="snapshots")],
}


def resnet(args):
    variants = VARIANTS | {"clone and pickle": lambda folder: [CloneAndPickle(folder)]} if args.paper else VARIANTS
    loader = batches(noise(64 * args.steps // 2, (3, 32, 32), 10), 64, True)
    seconds = in_turns(args, lambda: Classifier(resnet18(100)), loader, variants, max_epochs=2)
    return "ResNet-18 under Adam, batch 64, two epochs", seconds, 2 * len(loader)


def mlp(args):
    def make():
        return Classifier(nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)))

    loader = batches(noise(6400, (784,), 10), 64, True)
    return "An MLP of 784, 256 and 10 under Adam, batch 64", in_turns(args, make, loader, VARIANTS, max_epochs=20), 2000


class Small(Classifier):
    def __init__(self) -> None:
        super().__init__(nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)) for _ in range(40))))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), foreach=True)


def small(args):
    loader = batches(noise(8 * 500, (32,), 10), 8, True)
    seconds, model = in_turns(args, Small, loader, VARIANTS, max_epochs=1), Small().to(args.accelerator)
    optimizer, times = model.configure_optimizers(), []
    for _ in range(100):
        model.training_step([part.to(args.accelerator) for part in loader.dataset[:8]], 0).backward()
        start = clock(args.accelerator)
        optimizer.step()
        times.append(clock(args.accelerator) - start)
    return (
        f"160 small tensors, whose foreach AdamW step takes {1000 * statistics.median(times):.2f} ms",
        seconds,
        len(loader),
    )


class Sparse(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(10**6, 16, sparse=True)

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.table(batch[0]).prod(1).sum(1), batch[1])

    def configure_optimizers(self):
        return torch.optim.SparseAdam(self.parameters())


def sparse(args):
    loader = batches(Rows(torch.randint(10**6, (256_000, 2)), torch.randn(256_000)), 256, True)
    return (
        "A sparse table of 10⁶ × 16, batch 256",
        in_turns(args, Sparse, loader, VARIANTS, max_epochs=5),
        5 * len(loader),
    )


def lora(args):
    from examples.lora_secret import LanguageModel

    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50_000, (80, 32))]
    variants = {
        name: lambda folder, own=own: [*own(folder), ModelCheckpoint(folder / "saved")]
        for name, own in VARIANTS.items()
    }
    seconds = in_turns(args, LanguageModel, DataLoader(rows, 4), variants, max_epochs=3, enable_checkpointing=True)
    return "LoRA on distilgpt2, with a checkpoint each epoch", seconds, 60


class Pictures(Dataset):
    """With the usual augmentation of CIFAR-10."""

    def __init__(self) -> None:
        from torchvision import transforms

        self.data, self.targets = torch.randint(256, (6400, 32, 32, 3), dtype=torch.uint8).numpy(), [0, 1] * 3200
        steps = transforms.ToPILImage(), transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip()
        self.transform = transforms.Compose([*steps, transforms.ToTensor()])

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.transform(self.data[index]), self.targets[index]


def loaders(args):
    """A loader alone, for ten epochs. The last variant makes its batches as it does under the callback."""
    data = Pictures()
    seconds: dict[str, list[float]] = {"plain": [], "tracked": [], "recorded": []}
    for _ in range(args.repeats):
        made = {name: DataLoader(data if name == "plain" else track(data), 64) for name in seconds}
        (reader := Reader(made["recorded"])).listener = lambda reads: None
        made["recorded"] = loader_like(made["recorded"], made["recorded"].batch_sampler, reader)
        totals = dict.fromkeys(seconds, 0.0)
        for name in [*seconds] * 10:  # they take turns by epoch
            start = clock("cpu")
            for _ in made[name]:
                pass
            totals[name] += clock("cpu") - start
        for name, total in totals.items():
            seconds[name].append(total)
    return "A loader of augmented images, batch 64, for ten epochs", seconds, 1000


PARTS = {part.__name__: part for part in (resnet, mlp, small, sparse, lora, loaders)}


def prepare(threads: int = 1) -> None:
    quieten()
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--steps", type=int, default=300, help="of each ResNet-18 fit")
    parser.add_argument("--paper", action="store_true", help="also record ResNet-18 as the paper's code does")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/overhead"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    prepare(args.threads)
    for name in args.parts:
        file = args.out / f"{name}-{args.accelerator}-{args.threads}-{args.steps}-{args.repeats}.pt"
        show(*cached(file, lambda name=name: PARTS[name](args)))


if __name__ == "__main__":
    main()
