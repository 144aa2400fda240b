import json
import re

import h5py
import pytest

from lightning_amnesia import DamagedStoreError, DeltaStore, StoreError, Unlearner
from lightning_amnesia.store import manifest
from tests.kit import Net, assert_same, contents, exact, fit, loader, weights


def flip(file, at=-9):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def link_elsewhere(file):
    outside = file.parent.parent / "outside.h5"
    outside.write_bytes(file.read_bytes())
    with h5py.File(file, "r+") as opened:
        name = next(iter(opened))
        del opened[name]
        opened[name] = h5py.ExternalLink(str(outside), name)


def declare_a_petabyte(file):
    with h5py.File(file, "w") as opened:
        opened.create_dataset("rows", (10**9, 10**6), "u1", chunks=(1, 1024))


def symlink(file):
    file.symlink_to(file.rename(file.parent.parent / "moved"))


HARMS = {
    "flipped bit": flip,
    "flipped header bit": lambda file: flip(file, 100),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-100]),
    "missing": lambda file: file.unlink(),
    "external link": link_elsewhere,
    "absurd size": declare_a_petabyte,
    "symbolic link": symlink,
}


def assert_refused(path, model, message, error=DamagedStoreError):
    before, files = weights(model), contents(path)
    with pytest.raises(error, match=re.escape(message)):
        Unlearner(path).unlearn(model, range(40), repair=0)
    with pytest.raises(error, match=re.escape(message)):
        DeltaStore(path).verify()
    assert_same(model, before)
    assert contents(path) == files


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("kind", ["rows", "index", "snapshot"])
def test_damage_is_refused_by_file_name_before_the_model_changes(path, kind, harm):
    model = Net()
    fit(model, loader(), exact(path, keep="snapshots" if kind == "snapshot" else "steps"))
    file = max(path.glob(f"{kind}-*"))
    HARMS[harm](file)
    assert_refused(path, model, file.name)


def test_a_newer_format(path):
    model = Net()
    fit(model, loader(), exact(path))
    file = path / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    assert_refused(path, model, "manifest.json has store format 99", StoreError)


@pytest.mark.parametrize(
    "forge",
    [
        lambda content: setattr(content.segments[0], "rows", 10**12),
        lambda content: setattr(content.segments[0], "name", "../outside.h5"),
        lambda content: setattr(content, "steps", 10**12),
        lambda content: content.layouts[0][0].__setitem__(2, 10**12),
    ],
)
def test_a_manifest_with_a_right_checksum_and_absurd_contents(path, forge):
    model = Net()
    fit(model, loader(), exact(path))
    content = manifest.load(path)
    forge(content)
    (path / "manifest.json").write_bytes(content.to_bytes())
    assert_refused(path, model, "manifest.json")


def test_verify_finds_a_flipped_bit_in_any_file(path):
    model = Net()
    fit(model, loader(), exact(path))
    for sample in (1, 2):
        Unlearner(path).unlearn(model, sample, method="relabel")
    assert {name.split("-")[0] for name in contents(path)} == {
        "manifest.json",
        "roster",
        "index",
        "rows",
        "receipt",
        "unlearned",
        "restore",
        "commits",
        "fingerprints",
        "current.ckpt",
    }
    for name, data in contents(path).items():
        flip(path / name, len(data) // 2)
        with pytest.raises(DamagedStoreError, match="unlearned" if name == "current.ckpt" else name):
            DeltaStore(path).verify()
        (path / name).write_bytes(data)
    DeltaStore(path).verify()


def test_a_store_that_lost_its_manifest_is_not_recorded_over(path):
    fit(Net(), loader(), exact(path))
    (path / "manifest.json").unlink()
    files = contents(path)
    with pytest.raises(DamagedStoreError, match="missing"):
        fit(Net(), loader(), exact(path))
    assert contents(path) == files
