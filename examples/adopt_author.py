"""Fine-tunes with Hugging Face's Trainer, then adopts the model and forgets one author: python -m examples.adopt_author

Needs the `llm` extra, and downloads distilbert/distilgpt2 from huggingface.co. Authors and secrets are made up.
"""

import tempfile
from pathlib import Path

from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments, set_seed

from examples.passwords import AUTHORS, LINES, Texts, with_adapters
from lightning_amnesia import Unlearner


def main() -> None:
    set_seed(0)
    model, texts = with_adapters(), Texts()
    rows = [{"line": line} for line in LINES]

    def collate(items):
        return texts.collate([item["line"] for item in items])

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            f"{folder}/run",
            num_train_epochs=40,
            per_device_train_batch_size=2,
            learning_rate=2e-3,
            save_steps=120,
            remove_unused_columns=False,
            disable_tqdm=True,
            report_to="none",
        )
        Trainer(model, arguments, collate, rows).train()  # nothing is recorded
        texts.report("Trained", model)

        loader, checkpoints = DataLoader(rows, 2, collate_fn=collate), Path(folder, "run").glob("checkpoint-*")
        unlearner = Unlearner.adopt(f"{folder}/amnesia", model, data=loader, groups=AUTHORS, checkpoints=checkpoints)
        print(f"\n{unlearner.unlearn(model, groups='Alder', data=loader)}")
        model.save_pretrained(f"{folder}/deployed")
        unlearner.record_deletion(remove=True)
    texts.report("Unlearned", model)


if __name__ == "__main__":
    main()
