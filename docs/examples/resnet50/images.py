"""The trainer's data. Each batch depends on the seed and its number alone, so a run can resume."""

from __future__ import annotations

from pathlib import Path

import torch
from PIL import Image, ImageOps
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.datasets.folder import has_file_allowed_extension

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")

# An image's index, and the seed of its random crop.
Key = tuple[int, int]
Sample = tuple[torch.Tensor, int]


class DataError(Exception):
    pass


def _shown(path: Path) -> bool:
    """False for what editors and archivers leave behind, such as .ipynb_checkpoints and ._x.jpg."""
    return not path.name.startswith(".") and path.name != "__MACOSX"


def class_names(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise DataError(f"{folder} is no folder. The data needs train/CLASS/ and val/CLASS/")
    return sorted(path.name for path in folder.iterdir() if path.is_dir() and _shown(path))


def read_rgb(path: Path) -> Image.Image:
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
    except OSError as error:
        raise DataError(f"cannot read the image {path}: {error}") from error
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda value: value / 257)
    return image.convert("RGB")


class Folder(Dataset[Sample]):
    """FOLDER/CLASS/IMAGE. `classes` gives the labels, so a class may be missing from it."""

    def __init__(self, folder: Path, classes: list[str], size: int, crop: str) -> None:
        if unknown := sorted(set(class_names(folder)) - set(classes)):
            raise DataError(f"{folder} has classes that the training set lacks: {unknown}")
        self._samples = [
            (path, label)
            for label, name in enumerate(classes)
            for path in sorted((folder / name).rglob("*"))
            if has_file_allowed_extension(path.name, SUFFIXES)
            and _shown(path)
            and _shown(path.parent)
        ]
        if not self._samples:
            raise DataError(f"{folder} has no images in folders named after their classes")
        fit = {
            "random": [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()],
            "centre": [transforms.Resize(size * 8 // 7), transforms.CenterCrop(size)],
            "none": [transforms.Resize((size, size))],
        }[crop]
        scale = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        self._transform = transforms.Compose([*fit, transforms.ToTensor(), scale])

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, key: Key) -> Sample:
        path, label = self._samples[key[0]]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(key[1])
            return self._transform(read_rgb(path)), label


class Synthetic(Dataset[Sample]):
    """Noise with random labels, for measuring speed."""

    def __init__(self, count: int, classes: int, size: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self._images = torch.randn(min(count, 64), 3, size, size, generator=generator)
        self._labels = torch.randint(classes, (count,), generator=generator).tolist()

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, key: Key) -> Sample:
        return self._images[key[0] % len(self._images)], self._labels[key[0]]


Images = Folder | Synthetic


def training_batches(count: int, batch: int, rank: int, ranks: int, seed: int) -> list[list[Key]]:
    """One epoch for one rank. Images that would not fill a batch on every rank are left out."""
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(count, generator=generator).tolist()
    seeds = torch.randint(2**62, (count,), generator=generator).tolist()
    keys = list(zip(order, seeds, strict=True))
    starts = range(rank * batch, count - count % (batch * ranks), batch * ranks)
    return [keys[start : start + batch] for start in starts]


def evaluation_batches(count: int, batch: int, rank: int, ranks: int) -> list[list[Key]]:
    """Each image once, so the ranks may have unequal numbers of batches."""
    keys = [(index, 0) for index in range(rank, count, ranks)]
    return [keys[start : start + batch] for start in range(0, len(keys), batch)]
