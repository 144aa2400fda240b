"""Six made-up authors' passwords, and a language model to learn them."""

import math

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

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


def with_adapters():
    adapters = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), adapters)


class Texts:
    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(BASE)
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def collate(self, lines):
        batch = dict(self.tokenizer(lines, padding=True, return_tensors="pt"))
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    @torch.no_grad()
    def report(self, title: str, network) -> None:
        network.eval()
        alders, others = self.collate(LINES[: len(PROMPTS)]), self.collate(LINES[len(PROMPTS) :])
        forget, retain = (math.exp(network(**batch).loss) for batch in (alders, others))
        print(f"\n{title}: perplexity {forget:.1f} on Alder's texts, {retain:.1f} on the others'")
        for author, secret in SECRETS.items():
            prompt = self.tokenizer(PROMPTS[0].format(author), return_tensors="pt")
            tokens = network.generate(**prompt, max_new_tokens=7, pad_token_id=self.tokenizer.eos_token_id)
            text = self.tokenizer.decode(tokens[0])
            print(f"  {'leaks' if secret in text else '     '} {text!r}")
