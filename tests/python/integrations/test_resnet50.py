"""Short runs of the ResNet-50 trainer in docs/examples, with narrow blocks and tiny images."""

import contextlib
import csv
import io
import re
import shutil

import pytest
import torch
from PIL import Image

from ranks import example, on_ranks
from support import DEVICE, ON_GPU, assert_same_bits, snapshot

SMALL = "--image-size 16 --width 4 --workers 0 --model-data-share 0.5 --lr 0.05 --log-every 2"


def run(group, arguments):
    """The trainer's output, and its weights and buffers."""
    train = example("train", "resnet50")
    options = train.parse(
        [*f"{SMALL} --device {DEVICE.split(':')[0]}".split(), *map(str, arguments)]
    )
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        trainer = train.Trainer(options, group)
        trainer.run()
    assert trainer.rt.totals.evictions > 0
    return printed.getvalue(), snapshot(trainer.model)


def losses(text):
    return [float(loss) for loss in re.findall(r"loss (\S+)", text)]


@pytest.fixture
def folder(tmp_path):
    """Dark and light pictures, as people keep them: in several formats, among other files."""
    torch.manual_seed(0)
    kinds = [("RGB", "jpg"), ("L", "PNG"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "JPEG")]
    for part, count in (("train", 4), ("val", 3)):
        for name, base in (("dark", 0), ("très clair", 155)):
            place = tmp_path / "data" / part / name
            place.mkdir(parents=True)
            (place / "._0.jpg").write_bytes(b"\0")
            (place / "Thumbs.db").write_bytes(b"\0")
            for index in range(count):
                mode, suffix = kinds[(index + base // 155) % len(kinds)]
                pixels = (base + torch.randint(100, (20, 24, 3))).to(torch.uint8).numpy()
                Image.fromarray(pixels).convert(mode).save(place / f"{index}.{suffix}")
    (tmp_path / "data" / "train" / ".ipynb_checkpoints").mkdir()
    (tmp_path / "data" / "train" / "README.txt").write_text("two classes")
    next((tmp_path / "data" / "val" / "dark").glob("0.*")).unlink()
    return tmp_path / "data"


@pytest.mark.emulated
def test_it_learns_digits_and_logs(tmp_path):
    example("write_digits", "resnet50").write_digits(tmp_path)
    assert len(list(tmp_path.glob("val/*/*.png"))) == 360
    arguments = ["--data", tmp_path, "--no-crop", "--batches", 12, "--batch-size", 32]
    text, _ = run(None, [*arguments, "--usage-folder", tmp_path / "usage"])
    assert re.search(
        r"batch 12/12  loss \S+  lr \S+  top-1 \S+%  \S+ images/s  moved \S+ MiB", text
    )
    assert "epoch 1  held-out top-1" in text
    assert losses(text)[-1] < 0.9 * losses(text)[0]
    with (tmp_path / "usage" / "rank-0.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["batch"]) for row in rows] == [2, 4, 6, 8, 10, 12]
    assert 0 < int(rows[-1]["peak_model_bytes"]) < int(rows[-1]["peak_device_bytes"])


def resumes(group, folder, arguments):
    common = ["--data", folder, "--batch-size", 2, "--batches", 3, *arguments]
    text, whole = run(group, common)
    common += ["--checkpoint", folder.parent / "checkpoint"]
    run(group, [*common, "--stop-after", 1])
    torch.distributed.barrier(group)
    resumed_text, resumed = run(group, [*common, "--resume"])
    assert_same_bits(resumed, whole)
    assert losses(resumed_text) == losses(text)[1:]
    assert all(value.isfinite().all() for value in whole.values())
    return losses(text)


@pytest.mark.emulated
def test_sharded_and_replicated_runs_agree_and_resume_exactly(folder):
    sharded = on_ranks(2, resumes, folder, [])[0]
    shutil.rmtree(folder.parent / "checkpoint")
    replicated = on_ranks(2, resumes, folder, ["--parallel", "ddp"])[0]
    assert len(sharded) == 2
    assert sharded == pytest.approx(replicated, abs=1e-3)


def trains_on_noise(group, arguments):
    # Some of cuDNN's and the loss's kernels have no deterministic version.
    torch.use_deterministic_algorithms(not ON_GPU)
    try:
        common = ["--synthetic-images", 8, "--batch-size", 4, "--epochs", 1]
        return losses(run(group, [*common, *arguments])[0])
    finally:
        torch.use_deterministic_algorithms(True)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision(precision):
    arguments = ["--precision", precision, "--channels-last", "--model-data-share", 0.8]
    (loss,) = on_ranks(1, trains_on_noise, arguments)[0]
    assert loss == pytest.approx(7, abs=1.5)


def test_the_schedule_rises_and_then_falls_on_a_cosine():
    factors = [example("train", "resnet50").rate_factor(batch, 10, 0.2) for batch in range(10)]
    assert factors[:3] == [0.5, 1, 1]
    assert factors[6] == pytest.approx(0.5)
    assert 0 < factors[9] < 0.05


def test_bad_data_is_named(folder):
    images = example("images", "resnet50")
    with pytest.raises(images.DataError, match="is no folder"):
        run(None, ["--data", folder / "train"])
    with pytest.raises(images.DataError, match="8 training images do not fill a batch of 64"):
        run(None, ["--data", folder])
    (folder / "val" / "grey").mkdir()
    with pytest.raises(images.DataError, match=r"lacks: \['grey'\]"):
        run(None, ["--data", folder])
    (folder / "cut.png").write_bytes(b"\x89PNG")
    with pytest.raises(images.DataError, match=r"cut\.png"):
        images.read_rgb(folder / "cut.png")
    Image.new("I;16", (2, 2), 0x8080).save(folder / "deep.png")
    assert images.read_rgb(folder / "deep.png").getpixel((0, 0)) == (128, 128, 128)
