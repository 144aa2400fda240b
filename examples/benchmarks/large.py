"""A store's size, peak memory and a request's time for pretrained models: python -m examples.benchmarks.large

Needs the `llm` extra and Debian's `fortunes`, and downloads two models. Each stage runs in a process of its own.
"""

import argparse
import resource
import shutil
import time
from multiprocessing import get_context
from pathlib import Path

import lightning as L
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader

from examples.benchmarks.overhead import prepare
from examples.benchmarks.tasks import TOPICS, texts
from examples.classifier import QUIET
from lightning_amnesia import AmnesiacCallback, Unlearner

SMOL, MINILM = "HuggingFaceTB/SmolLM2-135M", "sentence-transformers/all-MiniLM-L6-v2"
TOKENS, PERSON = 24, list(range(8))


class Wrapper(L.LightningModule):
    def __init__(self, network) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch, batch_idx):
        return self.network(**batch).loss

    def configure_optimizers(self):
        rate = 1e-3 if hasattr(self.network, "peft_config") else 5e-5
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], rate)


def network_and_data(args):
    """LoRA learns the texts, and MiniLM their topics."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL if args.model == "lora" else MINILM)
    tokens = [(torch.tensor(tokenizer(text).input_ids[:TOKENS]), topic) for text, topic in texts(args)]
    rows = [{"input_ids": ids, "labels": ids if args.model == "lora" else topic} for ids, topic in tokens]
    rows = [row for row in rows if len(row["input_ids"]) == TOKENS]
    count, batch_size = (128, 4) if args.model == "lora" else (960, 16)
    return fresh(args), DataLoader(rows[:count], batch_size, shuffle=True), DataLoader(rows[count:][:160], batch_size)


def fresh(args):
    torch.manual_seed(0)
    if args.model == "minilm":
        return transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=len(TOPICS.split()))
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    return get_peft_model(base, LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))


def record(args) -> None:
    network, data, _ = network_and_data(args)
    callback = AmnesiacCallback(args.out / "recorded", start="unrelated")
    L.Trainer(max_epochs=args.epochs, devices=1, callbacks=[callback], **QUIET).fit(Wrapper(network), data)
    torch.save(network.state_dict(), args.out / "recorded.pt")
    trained, whole = (sum(p.nbytes for p in network.parameters() if p.requires_grad or every) for every in (0, 1))
    print(f"{args.model}: {trained / 1e6:.1f} MB trained, of {whole / 1e6:.1f} MB")


def request(args) -> None:
    network, data, validation = network_and_data(args)
    network.load_state_dict(torch.load(args.out / "recorded.pt", mmap=True))
    unlearn(Unlearner(args.out / "recorded"), Wrapper(network), data, validation)


def train_unrecorded(args) -> None:
    network, data, _ = network_and_data(args)
    options = transformers.TrainingArguments(
        args.out / "run",
        num_train_epochs=args.epochs,
        per_device_train_batch_size=data.batch_size,
        learning_rate=1e-3 if args.model == "lora" else 1e-4,
        save_steps=10**6,
        disable_tqdm=True,
        report_to="none",
    )
    transformers.Trainer(network, options, train_dataset=data.dataset).train()
    torch.save(network.state_dict(), args.out / "unrecorded.pt")


def adopt(args) -> None:
    network, data, _ = network_and_data(args)
    network.load_state_dict(torch.load(args.out / "unrecorded.pt", mmap=True))
    factory = None if args.model == "lora" else lambda: fresh(args)
    checkpoints = (args.out / "run").glob("checkpoint-*")
    Unlearner.adopt(args.out / "adopted", network, data=data, checkpoints=checkpoints, model_factory=factory)


def request_after_adoption(args) -> None:
    network, data, validation = network_and_data(args)
    network.load_state_dict(torch.load(args.out / "unrecorded.pt", mmap=True))
    unlearn(Unlearner(args.out / "adopted"), network, data, validation)


def unlearn(unlearner, model, data, validation) -> None:
    accepted = "forgetting", "retained", "validation"  # so that the store's size can be measured in any case
    receipt = unlearner.unlearn(model, PERSON, data=data, validation=validation, accept=accepted, progress=False)
    print(f"  {receipt.seconds:.0f} s in the request, after {receipt.total_steps} steps")
    for name, check in receipt.checks.items():
        print(f"  {name}: {check}")


def measured(stage, args) -> None:
    prepare()
    start = time.perf_counter()
    stage(args)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    store = args.out / ("recorded" if stage in (record, request) else "adopted")
    size = sum({file.stat().st_ino: file.stat().st_size for file in store.glob("*")}.values())  # a link counts once
    line = f"{stage.__name__}: {seconds:.0f} s, a peak of {peak:.2f} GB, and a store of {size / 1e6:.0f} MB"
    (args.out / f"{stage.__name__}.txt").write_text(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["lora", "minilm"])
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--fortunes", default="/usr/share/games/fortunes", help="the folder of Debian's `fortunes`")
    parser.add_argument("--out", type=Path, default=Path("runs/large"))
    args = parser.parse_args()
    args.out /= args.model
    args.out.mkdir(parents=True, exist_ok=True)
    for stage in (record, request, train_unrecorded, adopt, request_after_adoption):
        result = args.out / f"{stage.__name__}.txt"
        if not result.exists():
            if stage is record:
                shutil.rmtree(args.out / "recorded", ignore_errors=True)
            process = get_context("spawn").Process(target=measured, args=(stage, args))
            process.start()
            process.join()
        print(result.read_text(), flush=True)


if __name__ == "__main__":
    main()
