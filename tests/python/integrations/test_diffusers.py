"""A diffusers pipeline under one limit, and docs/examples/diffusion.py, on a tiny FLUX."""

import contextlib
import re
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import twinmem
from support import DEVICE, TORCH_DEVICE, assert_same_bits

diffusers = pytest.importorskip("diffusers")

SCRIPT = Path(__file__).parents[3] / "docs" / "examples" / "diffusion.py"
LIMIT = 128 * 1024


def tiny_flux():
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"<pad>": 0, "a": 1, "red": 2, "blue": 3}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", model_max_length=8
    )
    clip = transformers.CLIPTextConfig(
        vocab_size=8,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=1,
        eos_token_id=2,
    )
    t5 = transformers.T5Config(
        vocab_size=8, d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2
    )
    torch.manual_seed(0)
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, shift_factor=0.1),
        text_encoder=transformers.CLIPTextModel(clip).eval(),
        tokenizer=tokenizer,
        text_encoder_2=transformers.T5EncoderModel(t5).eval(),
        tokenizer_2=tokenizer,
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=2,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=32,
            pooled_projection_dim=32,
            axes_dims_rope=(4, 6, 6),
            guidance_embeds=True,
        ),
    )


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    from PIL import Image

    model, data = tmp_path_factory.mktemp("flux"), tmp_path_factory.mktemp("images")
    tiny_flux().save_pretrained(model)
    for colour in ("red", "blue"):
        Image.new("RGB", (12, 10), colour).save(data / f"{colour}.png")
        (data / f"{colour}.txt").write_text(f"a {colour}")
    return model, data


def draw(pipeline):
    torch.manual_seed(1)
    sizes = {"height": 8, "width": 8, "max_sequence_length": 8, "num_inference_steps": 2}
    return pipeline("a red", output_type="pt", **sizes).images.cpu()


def test_a_pipeline_draws_the_same_image_and_copies_nothing_back(device, tmp_path):
    expected, pipeline = draw(tiny_flux().to(TORCH_DEVICE)), tiny_flux()
    with pytest.raises(twinmem.InvalidArgumentError, match="not a pipeline"):
        twinmem.manage(pipeline, device=device, init=True)
    with twinmem.manage(pipeline, device=device, model_data_limit=LIMIT) as rt:
        assert pipeline.device == rt.device
        assert torch.equal(draw(pipeline), expected)
        assert rt.totals.h2d_bytes > 4 * LIMIT
        assert rt.totals.d2h_bytes == 0
        pipeline.vae.save_pretrained(tmp_path)
        with pytest.raises(twinmem.InvalidArgumentError, match="which module of the pipeline"):
            rt.load(tmp_path)
    assert torch.equal(draw(pipeline.to(TORCH_DEVICE)), expected)


@contextlib.contextmanager
def all_resident(pipeline, *_, **__):
    """Takes the place of `manage`, and only moves everything to the device."""

    def move(tensors, name):
        tensors[:] = [tensor.to(TORCH_DEVICE) for tensor in tensors]

    pipeline.to(TORCH_DEVICE)
    totals = types.SimpleNamespace(peak_model_bytes=0, move_volume=0)
    yield types.SimpleNamespace(manage_tensors=move, save=lambda *_, **__: None, totals=totals)


@pytest.fixture
def example(inputs, monkeypatch, capsys):
    def run(output, *arguments):
        sizes = f"--pixels 8 --text-tokens 8 --sampling-steps 2 --model-data-limit {LIMIT}B"
        listed = [SCRIPT, *inputs, output, "--device", DEVICE, "--lr", 0.01, *sizes.split()]
        monkeypatch.setattr(sys, "argv", list(map(str, [*listed, *arguments])))
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("options", ["", "--lora 2", "--lora 2 --int8"])
def test_the_example_resumes_to_the_bits_of_plain_pytorch(
    example, inputs, tmp_path, monkeypatch, options
):
    if "--int8" in options:
        pytest.importorskip("torchao")
    managed, plain = tmp_path / "managed", tmp_path / "plain"
    example(managed, "--steps", 2, *options.split())
    printed = example(managed, "--steps", 4, "--prompt", "a red", *options.split())
    assert re.findall(r"step (\d)", printed) == ["3", "4"]
    assert 0 < float(re.search(r"on the device: ([\d.]+) KiB", printed)[1]) <= LIMIT / 1024
    stored = twinmem._core.CheckpointReader(managed / "checkpoint").types("members")
    assert {name.split(".")[0] for name in stored} == {"transformer", "ema"}

    monkeypatch.setattr(twinmem, "manage", all_resident)
    example(plain, "--steps", 4, "--prompt", "a red", *options.split())
    (file,) = managed.glob("*.safetensors" if options else "transformer/*.safetensors")
    assert {each.dtype for each in load_file(file).values()} == {torch.bfloat16}
    assert_same_bits(load_file(file), load_file(plain / file.relative_to(managed)))
    assert (managed / "sample.png").read_bytes() == (plain / "sample.png").read_bytes()

    pipeline = diffusers.FluxPipeline.from_pretrained(inputs[0])
    untrained = draw(pipeline)
    if options:
        pipeline.load_lora_weights(managed)
    else:
        pipeline.transformer = type(pipeline.transformer).from_pretrained(managed / "transformer")
    assert not torch.equal(draw(pipeline), untrained)


def test_the_example_refuses_8_bit_weights_that_would_train(example, tmp_path, capsys):
    with pytest.raises(SystemExit):
        example(tmp_path, "--int8")
    assert "--int8 needs --lora" in capsys.readouterr().err
