"""Adopts a Hugging Face model that was fine-tuned without us, and forgets one author: python -m examples.adopt_author

Needs the `llm` extra, and downloads distilbert/distilgpt2 from huggingface.co. Authors and secrets are made up.
"""

import tempfile

import torch
from torch.utils.data import DataLoader

from examples.classifier import quieten
from examples.lora_secret import AUTHORS, LINES, LanguageModel, Texts
from lightning_amnesia import Unlearner

EPOCHS = 30


def main() -> None:
    quieten()
    torch.manual_seed(0)
    model, texts = LanguageModel(), Texts()
    loader, optimizer = DataLoader(LINES, 2, shuffle=True, collate_fn=texts.collate), model.configure_optimizers()
    for _ in range(EPOCHS):  # any loop will do: nothing is recorded
        for batch in loader:
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
    texts.report("Trained", model)
    with tempfile.TemporaryDirectory() as store:
        unlearner = Unlearner.adopt(store, model, data=loader, steps=EPOCHS * len(loader), groups=AUTHORS)
        print(f"\n{unlearner.unlearn(model, groups='Alder', data=loader)}")
    texts.report("Unlearned", model)


if __name__ == "__main__":
    main()
