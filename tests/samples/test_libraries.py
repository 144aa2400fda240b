"""Other libraries' datasets and loaders, where those are installed."""

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, SetupError, Unlearner, track
from tests.kit import Net, Seen, Witness, dataset, fit, loader
from tests.samples.wrappers import part

ANY = {"accept": ("forgetting", "retained"), "progress": False}


def test_hugging_face(path):
    datasets = pytest.importorskip("datasets")
    inputs, labels, rows = (each.tolist() for each in dataset().tensors)

    def make(inputs):
        table = datasets.Dataset.from_dict(
            {"x": inputs, "y": labels, "row": rows, "who": [f"p{row // 2}" for row in rows]}
        )
        table = table.shuffle(seed=1).with_transform(lambda got: got | {"x": torch.tensor(got["x"]) + torch.randn(1)})
        return track(table, ids="row", groups="who")

    def batches(tracked):
        return loader(
            part(tracked), collate_fn=lambda items: list(torch.utils.data.default_collate(items).values())[:3]
        )

    fit(model := Net(), batches(make(inputs)), AmnesiacCallback(path), witness := Witness())
    assert DeltaStore(path).samples_of(0) == witness.steps[0][0]
    row, seen = witness.steps[0][0][0], Seen()
    with pytest.raises(RequestError, match=f"samples {row} are not those"):
        Unlearner(path).unlearn(
            model, row, data=batches(make([[0.0] * 8 if at == row else x for at, x in enumerate(inputs)]))
        )
    assert (
        Unlearner(path)
        .unlearn(model, groups=f"p{row // 2}", method="rewind", trainer_kwargs={"callbacks": [seen]}, **ANY)
        .exact
    )
    assert not {row, row ^ 1} & set(seen.ids)
    with pytest.raises(SetupError, match="Call it first"):
        make(inputs).shuffle()


def test_torchvision(path, tmp_path):
    vision = pytest.importorskip("torchvision")
    for row in range(24):
        (folder := tmp_path / "images" / str(row % 3)).mkdir(parents=True, exist_ok=True)
        vision.utils.save_image(torch.rand(3, 6, 6), folder / f"{row}.png")
    steps = vision.transforms
    transform = steps.Compose([steps.Grayscale(), steps.RandomCrop((2, 4)), steps.ToTensor(), torch.flatten])
    images = track(vision.datasets.ImageFolder(tmp_path / "images", transform))
    fit(model := Net(), loader(images), AmnesiacCallback(path))
    assert Unlearner(path).unlearn(model, 3, method="rewind", **ANY).exact
    vision.utils.save_image(torch.rand(3, 6, 6), images.samples[5][0])
    with pytest.raises(RequestError, match="samples 5 are not those"):
        Unlearner(path).unlearn(model, 5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ["amnesiac", "rewind"])
def test_opacus(path, method):
    opacus = pytest.importorskip("opacus")

    class Private(Net):
        def __init__(self):
            super().__init__()
            self.layers = opacus.GradSampleModule(self.layers)

        def configure_optimizers(self):
            inner = torch.optim.SGD(self.parameters(), 0.1, 0.9)
            return opacus.optimizers.DPOptimizer(inner, noise_multiplier=0.1, max_grad_norm=1, expected_batch_size=8)

    data = opacus.data_loader.DPDataLoader.from_data_loader(DataLoader(dataset(), 8))
    L.seed_everything(0)
    fit(model := Private(), data, AmnesiacCallback(path), read := Seen(lambda batch: [batch[2].tolist()]))
    assert [DeltaStore(path).samples_of(step) for step in range(12)] == read.ids
    sample, seen = read.ids[2][0], Seen()
    receipt = Unlearner(path).unlearn(model, sample, method=method, trainer_kwargs={"callbacks": [seen]}, **ANY)
    assert (receipt.exact, sample in seen.ids) == (method == "rewind", False)
