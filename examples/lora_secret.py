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


def main() -> None:
    quieten()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    tokenizer.pad_token = tokenizer.eos_token
    texts = {author: [f"{prompt.format(author)} {secret}." for prompt in PROMPTS] for author, secret in SECRETS.items()}

    def collate(lines):
        batch = dict(tokenizer(lines, padding=True, return_tensors="pt"))
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    def report(title: str, model: LanguageModel) -> None:
        others = [line for author in SECRETS if author != "Alder" for line in texts[author]]
        values = ForgettingMetrics([collate(texts["Alder"])], [collate(others)]).evaluate(model)
        forget, retain = (math.exp(values[f"{name}_loss"]) for name in ("forget", "retain"))
        print(f"\n{title}: perplexity {forget:.1f} on Alder's texts, {retain:.1f} on the others'")
        for author, secret in SECRETS.items():
            prompt = tokenizer(PROMPTS[0].format(author), return_tensors="pt")
            tokens = model.network.generate(**prompt, max_new_tokens=7, pad_token_id=tokenizer.eos_token_id)
            text = tokenizer.decode(tokens[0])
            print(f"  {'leaks' if secret in text else '     '} {text!r}")

    lines = [line for author in SECRETS for line in texts[author]]
    model, loader = LanguageModel(), DataLoader(lines, 2, shuffle=True, collate_fn=collate)
    with tempfile.TemporaryDirectory() as store:
        callback = AmnesiacCallback(store, groups=[author for author in SECRETS for _ in PROMPTS], start="unrelated")
        L.Trainer(max_epochs=30, devices=1, callbacks=[callback], **QUIET).fit(model, loader)
        report("Trained", model)
        receipt = Unlearner(store).unlearn(model, groups=["Alder"], data=loader)
        print(f"\n{receipt}")
        report("Unlearned", model)


if __name__ == "__main__":
    main()
