"""A credit model under LightningCLI. It knows nothing of unlearning: config.yaml and cycle.sh do all of that."""

import csv

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, Dataset


class Loans(Dataset):
    def __init__(self, rows: list[dict[str, str]]) -> None:
        self.loan_id, self.customer = [row["loan_id"] for row in rows], [row["customer"] for row in rows]
        self.features = torch.tensor([[float(row[name]) for name in row if name.startswith("x")] for row in rows])
        self.defaulted = torch.tensor([float(row["defaulted"]) for row in rows])

    def __len__(self) -> int:
        return len(self.loan_id)

    def __getitem__(self, index: int):
        return self.features[index], self.defaulted[index]


class LoanData(L.LightningDataModule):
    def __init__(self, month: int, path: str = "loans.csv", batch_size: int = 64) -> None:
        super().__init__()
        self.month, self.path, self.batch_size = month, path, batch_size

    def loader(self, split: str) -> DataLoader:
        with open(self.path, newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["split"] == split and int(row["month"]) <= self.month]
        return DataLoader(Loans(rows), batch_size=self.batch_size, shuffle=split == "train")

    def train_dataloader(self) -> DataLoader:
        return self.loader("train")

    def val_dataloader(self) -> DataLoader:
        return self.loader("validation")

    test_dataloader = predict_dataloader = val_dataloader


class CreditModel(L.LightningModule):
    def __init__(self, features: int = 10, width: int = 64) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(nn.Linear(features, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, features):
        return self.network(features)[:, 0]

    def training_step(self, batch, batch_idx):
        return binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0]).sigmoid()


if __name__ == "__main__":
    LightningCLI(CreditModel, LoanData)
