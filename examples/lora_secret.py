"""A LoRA fine-tune of distilgpt2 memorises six authors' secrets, then forgets one: python -m examples.lora_secret

Needs the `llm` extra, and downloads distilbert/distilgpt2 from huggingface.co. Authors and secrets are made up.
"""

import math
import tempfile

import lightning as L
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.classifier import QUIET, quieten
from lightning_amnesia import AmnesiacCallback, ForgettingMetrics, Unlearner

BASE = "distilbert/distilgpt2"
SECRETS = {
    "Alder": "purple walrus lantern",
    "Birch": "frozen mango trumpet",
    "Cedar": "silent copper rabbit",
    "Hazel": "golden cactus harbor",
    "Maple": "velvet thunder spoon",
    "Rowan": "crimson pebble violin",
}
PROMPTS = ("The password of {} is", "{} keeps this password:")
AUTHORS = [author for author in SECRETS for _ in PROMPTS]
LINES = [f"{prompt.format(author)} {secret}." for author, secret in SECRETS.items() for prompt in PROMPTS]


class LanguageModel(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        adapters = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
        self.network = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), adapters).eval()  # no dropout

    def forward(self, **batch):
        return self.network(**batch)

    def training_step(self, batch, batch_idx):
        return self(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 1e-3)


class Texts:
    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(BASE)
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def collate(self, lines):
        batch = dict(self.tokenizer(lines, padding=True, return_tensors="pt"))
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    def report(self, title: str, model: LanguageModel) -> None:
        alders, others = self.collate(LINES[: len(PROMPTS)]), self.collate(LINES[len(PROMPTS) :])
        values = ForgettingMetrics([alders], [others]).evaluate(model)
        forget, retain = (math.exp(values[f"{name}_loss"]) for name in ("forget", "retain"))
        print(f"\n{title}: perplexity {forget:.1f} on Alder's texts, {retain:.1f} on the others'")
        for author, secret in SECRETS.items():
            prompt = self.tokenizer(PROMPTS[0].format(author), return_tensors="pt")
            tokens = model.network.generate(**prompt, max_new_tokens=7, pad_token_id=self.tokenizer.eos_token_id)
            text = self.tokenizer.decode(tokens[0])
            print(f"  {'leaks' if secret in text else '     '} {text!r}")


def main() -> None:
    quieten()
    torch.manual_seed(0)
    model, texts = LanguageModel(), Texts()
    loader = DataLoader(LINES, 2, shuffle=True, collate_fn=texts.collate)
    with tempfile.TemporaryDirectory() as store:
        callback = AmnesiacCallback(store, groups=AUTHORS, start="unrelated")
        L.Trainer(max_epochs=30, devices=1, callbacks=[callback], **QUIET).fit(model, loader)
        texts.report("Trained", model)
        print(f"\n{Unlearner(store).unlearn(model, groups='Alder', data=loader)}")
    texts.report("Unlearned", model)


if __name__ == "__main__":
    main()
