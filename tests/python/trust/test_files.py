"""A file that is not what was saved is refused before anything changes."""

import json
import random
import struct

import pytest
import safetensors.torch
from torch import nn

import twinmem
from support import assert_same_bits, mlp, snapshot
from twins import deferred_adamw, steps


def with_header(raw, edit):
    size = struct.unpack("<Q", raw[:8])[0]
    text = edit(raw[8 : 8 + size])
    return struct.pack("<Q", len(text)) + text + raw[8 + size :]


def with_entries(raw, **changes):
    def edit(text):
        header = json.loads(text)
        header["weight"] |= changes
        return json.dumps(header).encode()

    return with_header(raw, edit)


def damaged(raw):
    yield raw + b"\0"
    yield raw[:300] + raw[200:]
    yield raw[:-1]
    for offsets in ([0, 256], [36, 292], [32, 288, 288], [32]):
        yield with_entries(raw, data_offsets=offsets)
    yield with_header(raw, lambda text: b"\xef\xbb\xbf" + text)
    yield with_header(raw, lambda text: text + b"\0junk")
    yield with_header(raw, lambda text: text.replace(b'"dtype"', b'"dtype":"F32","dtype"'))
    for metadata in (b'{"step":1}', b"[]", b'"text"', b"null"):
        yield with_header(raw, lambda text, m=metadata: b'{"__metadata__":' + m + b"," + text[1:])
    draw = random.Random(0)
    for _ in range(400):
        at = draw.randrange(150)
        yield raw[:at] + bytes([draw.choice(b'0123456789 ,:"[]{}-.e\0\xff')]) + raw[at + 1 :]


def test_what_safetensors_refuses_is_refused_by_name(device, tmp_path):
    model, path, refused = nn.Linear(8, 8), tmp_path / "model.safetensors", 0
    expected = snapshot(model)
    raw = safetensors.torch.save({name: value + 1 for name, value in expected.items()})
    with twinmem.manage(model, device=device) as rt:
        for content in damaged(raw):
            path.write_bytes(content)
            try:
                safetensors.torch.load_file(path)
            except safetensors.SafetensorError:
                refused += 1
                with pytest.raises(twinmem.InvalidArgumentError, match=r"model\.safetensors"):
                    rt.load(path)
        assert_same_bits(snapshot(model), expected)
    assert refused > 300


def optimizer_of(index):
    return index["extra"]["optimizers"][0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda index: optimizer_of(index)["extra"].update(version=2), "format version 2"),
        (
            lambda index: optimizer_of(index)["extra"].update(loss_scale="x", finite_steps=[]),
            "damaged",
        ),
        (
            lambda index: optimizer_of(index)["groups"][0]["options"].update(lr=0.07),
            "not what was saved",
        ),
        (lambda index: optimizer_of(index)["state"].pop("0.0.bias"), "not what was saved"),
        (lambda index: index["extra"].update(user=8), "not what was saved"),
    ],
)
def test_a_changed_index_is_found_before_a_weight_is_written(device, edit, message, tmp_path):
    model, path = mlp(2), tmp_path / "twinmem-checkpoint.json"
    with twinmem.manage(model, optimizer := deferred_adamw(model), device) as rt:
        steps(model, optimizer)
        rt.save(tmp_path, 7)
        steps(model, optimizer)
        before, index = snapshot(model, optimizer), json.loads(path.read_text())
        respaced = json.dumps(index, indent=4).replace("\n", "\r\n")
        edit(index)
        path.write_text(json.dumps(index))
        with pytest.raises(twinmem.InvalidArgumentError, match=message):
            rt.load(tmp_path)
        assert_same_bits(snapshot(model, optimizer), before)
        path.write_text(respaced)
        assert rt.load(tmp_path) == 7


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("architectures", 5),
        ("architectures", [5]),
        ("num_hidden_layers", -1),
        ("num_hidden_layers", 10**6),
        ("num_hidden_layers", "32"),
        ("hidden_size", 0),
        ("num_attention_heads", 2.5),
        ("vocab_size", 10**18),
    ],
)
def test_plan_names_the_field_that_makes_no_sense(key, value, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", key: value}))
    with pytest.raises(twinmem.InvalidArgumentError, match=f'config.json: "{key}" must be'):
        twinmem.plan(tmp_path, "24GiB", 2048)
