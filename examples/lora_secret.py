"""A LoRA fine-tune of distilgpt2 memorises six authors' secrets, then forgets one: python -m examples.lora_secret

Needs the `llm` extra, and downloads distilbert/distilgpt2 from huggingface.co. Authors and secrets are made up.
"""

import tempfile

import lightning as L
import torch
from torch.utils.data import DataLoader

from examples.classifier import QUIET, quieten
from examples.passwords import AUTHORS, LINES, Texts, with_adapters
from lightning_amnesia import AmnesiacCallback, Unlearner


class LanguageModel(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = with_adapters().eval()  # no dropout

    def forward(self, **batch):
        return self.network(**batch)

    def training_step(self, batch, batch_idx):
        return self(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 1e-3)


def main() -> None:
    quieten()
    torch.manual_seed(0)
    model, texts = LanguageModel(), Texts()
    loader = DataLoader(LINES, 2, shuffle=True, collate_fn=texts.collate)
    with tempfile.TemporaryDirectory() as store:
        callback = AmnesiacCallback(store, groups=AUTHORS, start="unrelated")
        L.Trainer(max_epochs=30, devices=1, callbacks=[callback], **QUIET).fit(model, loader)
        texts.report("Trained", model.network)
        print(f"\n{Unlearner(store).unlearn(model, groups='Alder', data=loader)}")
    texts.report("Unlearned", model.network)


if __name__ == "__main__":
    main()
