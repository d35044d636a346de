"""Tensors that are saved for backward leave the device, and nothing else changes."""

import contextlib
import gc
import threading

import pytest
import torch
from torch import nn

import twinmem
from support import (
    DEVICE,
    ON_GPU,
    TORCH_DEVICE,
    WIDTH,
    assert_same_bits,
    free_leftovers,
    llama,
    llama_loss,
    mlp,
    mlp_loss,
    weight_bytes,
)
from twins import EvictAll, adamw, assert_like_plain, outcome, plain_outcome, sgd, steps, stressed

# A GPU's allocator works in pages of 20 MiB, so its activations must be far larger.
ROWS = 2**16 if ON_GPU else 512
ROW_BYTES = 4 * WIDTH
LAYERS = 16
#: Each block of `mlp` saves three tensors of its input's size.
ALL_BYTES = 3 * LAYERS * ROWS * ROW_BYTES


def deep():
    return mlp(LAYERS)


def batch(rows=8):
    return torch.randn(rows, WIDTH).to(TORCH_DEVICE)


def third_of_the_activations(device):
    """A memory limit for `deep`, beside what the process holds already."""
    free_leftovers()
    workspaces = 96 << 20 if ON_GPU else 0
    return device.allocated_bytes + workspaces + ALL_BYTES // 3


def moved(stats):
    return stats.d2h_bytes_by_kind["activation"], stats.h2d_bytes_by_kind["activation"]


def train_within(device, limit, run, build=deep, optimizer=adamw, **options):
    expected = plain_outcome(run, build, optimizer)
    model = build()
    stepper = optimizer(model)
    with twinmem.manage(model, stepper, device, memory_limit=limit, **options) as rt:
        assert_same_bits(outcome(run, model, stepper, rt), expected)
    assert rt.totals.peak_device_bytes <= limit
    return rt


def long_steps(count):
    return lambda model, optimizer, _: steps(model, optimizer, count, lambda m: mlp_loss(m, ROWS))


class TestUnderALimit:
    def test_activations_of_three_times_the_limit_train_and_are_planned(self, device):
        rt = train_within(device, third_of_the_activations(device), long_steps(6))
        first, last = rt.history[0], rt.history[-1]
        assert min(moved(first)) > ALL_BYTES // 2
        assert last.steady
        assert ALL_BYTES // 2 < moved(last)[1] <= moved(last)[0] <= ALL_BYTES
        assert 0.9 * ALL_BYTES < last.peak_activation_bytes <= ALL_BYTES
        # Weights, gradients, two moments and the temporaries of the step.
        assert last.peak_model_bytes <= 5 * weight_bytes(deep())

    @pytest.mark.parametrize("options", [{"activations": "resident"}, {"policy": "gemini"}])
    def test_they_stay_unless_the_option_and_the_policy_allow_it(self, device, options):
        with pytest.raises(torch.OutOfMemoryError):
            train_within(device, third_of_the_activations(device), long_steps(1), **options)

    def test_nothing_moves_without_pressure(self, device):
        limit = third_of_the_activations(device) + 2 * ALL_BYTES
        rt = train_within(device, limit, long_steps(3))
        assert rt.totals.peak_activation_bytes > 0
        assert moved(rt.totals) == (0, 0)

    def test_they_do_not_count_against_the_limit_on_model_data(self, device):
        most = weight_bytes(deep()) // 2
        roomy = third_of_the_activations(device) + 2 * ALL_BYTES
        for limit in (roomy, third_of_the_activations(device)):
            rt = train_within(device, limit, long_steps(5), model_data_limit=most)
            assert rt.totals.peak_model_bytes <= most
            assert (moved(rt.totals)[0] > 0) == (limit != roomy)

    def test_sizes_that_change_keep_the_plan_and_the_host_memory(self, device):
        def run(model, optimizer, _):
            for sixteenths in (16, 16, 16, 9, 15, 11, 13, 2, 14):
                steps(model, optimizer, 1, lambda m, n=sixteenths: mlp_loss(m, ROWS * n // 16))

        rt = train_within(device, third_of_the_activations(device), run)
        assert all(stats.steady for stats in rt.history[3:])
        assert rt.history[-1].peak_host_bytes <= 1.1 * rt.history[2].peak_host_bytes

    def test_growing_batches_train(self, device):
        def run(model, optimizer, _):
            for eighths in range(1, 9):
                steps(model, optimizer, 1, lambda m, n=eighths: mlp_loss(m, ROWS * n // 8))

        train_within(device, third_of_the_activations(device), run)

    def test_the_host_limit_holds_and_is_named(self, device):
        model = deep()
        optimizer, limit = sgd(model), third_of_the_activations(device)
        with twinmem.manage(model, optimizer, device, limit, host_limit=ALL_BYTES // 4) as rt:
            with pytest.raises((twinmem.HostMemoryError, torch.OutOfMemoryError), match="host_lim"):
                mlp_loss(model, ROWS)
            steps(model, optimizer, 2, lambda m: mlp_loss(m, ROWS // 4))
            assert rt.totals.peak_host_bytes <= ALL_BYTES // 4

    @pytest.mark.emulated
    def test_replay_and_a_saved_trace_know_them(self, device, tmp_path):
        limit = third_of_the_activations(device)
        model = deep()
        optimizer = adamw(model)
        with twinmem.manage(model, optimizer, device, limit) as rt:
            long_steps(7)(model, optimizer, rt)
            rt.save_trace(tmp_path / "trace.json")
            trace, last = rt.trace, rt.last_iteration
        assert twinmem.Trace.load(tmp_path / "trace.json") == trace
        assert not trace.recomputes
        assert moved(twinmem.replay(trace)) == moved(last)
        assert 0 < twinmem.lower_bound_bytes(trace) <= last.move_volume
        with pytest.raises(twinmem.OutOfMemoryError, match="memory_limit"):
            twinmem.replay(trace, "lru")
        roomy = twinmem.replay(trace, "lru", memory_limit=2 * ALL_BYTES)
        assert roomy.move_volume == 0
        assert roomy.peak_device_bytes > ALL_BYTES

        for policy, kinds in (("auto", 4), ("lru", 3)):
            model = deep()
            with twinmem.manage(model, adamw(model), device, policy=policy) as rt:
                rt.load_trace(tmp_path / "trace.json")
                tensors = rt.trace.tensors
                assert len({tensors[use.id].kind for use in rt.trace.uses}) == kinds

    def test_logits_that_do_not_fit_are_named(self, device):
        length = 2**13 if ON_GPU else 64
        model = llama(vocab_size=5000, tie_word_embeddings=False)
        free_leftovers()
        limit = device.allocated_bytes + 2 * (2 * length * 5000 * 4) + 2 * weight_bytes(model) // 3
        refused = pytest.raises(torch.OutOfMemoryError, match=r"(?s)vocabulary of 5000.*fused loss")
        with twinmem.manage(model, device=device, memory_limit=limit), refused:
            llama_loss(model, length).backward()


def like_plain(device, run, build=mlp):
    rt = assert_like_plain(device, run, "activations", build, sgd)
    assert min(moved(rt.totals)) > 0


class TestAutograd:
    def test_retain_graph(self, device):
        def run(model, optimizer, _):
            for _ in range(2):
                loss = mlp_loss(model)
                loss.backward(retain_graph=True)
                loss.backward()
                optimizer.step()
            with pytest.raises(RuntimeError, match="second time"):
                loss.backward()

        like_plain(device, run)

    def test_double_backward(self, device):
        def run(model, optimizer, _):
            for _ in range(2):
                inputs = batch().requires_grad_()
                (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
                slope.square().sum().backward()
                optimizer.step()

        like_plain(device, run)

    def test_graphs_that_overlap_or_are_dropped(self, device):
        def run(model, optimizer, _):
            for _ in range(2):
                first, dropped, second = (mlp_loss(model) for _ in range(3))
                first.backward()
                del dropped
                second.backward()
                optimizer.step()

        like_plain(device, run)

    @pytest.mark.parametrize("what", ["activation", "weight"])
    def test_a_write_to_a_saved_tensor_is_refused(self, device, what):
        model, seen = mlp(), []
        model[2][1].register_forward_hook(lambda _module, _inputs, output: seen.append(output))
        with stressed(twinmem.manage(model, device=device, policy=EvictAll())):
            loss = mlp_loss(model)
            with torch.no_grad():
                (seen[0] if what == "activation" else model[3][1].weight).mul_(2)
            origin = "NativeLayerNormBackward0|MulBackward0" if what == "activation" else ""
            with pytest.raises(RuntimeError, match=f"modified by an inplace operation.*({origin})"):
                loss.backward()

    def test_a_tensor_that_the_program_holds_stays_ordinary(self, device):
        def run(model, optimizer, _):
            seen = []
            hook = model[2].register_forward_hook(lambda _m, _i, output: seen.append(output[1:]))
            loss = mlp_loss(model)
            address = seen[0].data_ptr()
            seen[0].data.mul_(0.5)
            loss.backward()
            assert seen[0].data_ptr() == address
            hook.remove()

        like_plain(device, run)

    def test_a_custom_function_gets_its_own_weight_back(self, device):
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, inputs, weight):
                ctx.save_for_backward(None, weight.detach(), inputs, weight)
                return inputs * weight

            @staticmethod
            def backward(ctx, gradient):
                _, values, inputs, weight = ctx.saved_tensors
                weight.grad = (gradient * inputs).sum(0) * weight.factor
                return gradient * values, None

        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.full((WIDTH,), 0.9))

            def forward(self, inputs):
                self.weight.factor = 2
                return Scale.apply(inputs.sin(), self.weight)

        def run(model, optimizer, _):
            model(batch()).sum().backward()
            assert all(block.weight.grad is not None for block in model)

        like_plain(device, run, lambda: nn.Sequential(Block(), Block(), Block()))

    def test_torch_func(self, device):
        class Slope(nn.Module):
            def forward(self, inputs):
                return torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(inputs)

        def run(model, optimizer, _):
            steps(model, optimizer)
            yield torch.func.grad(lambda inputs: model(inputs).sum())(batch())

        like_plain(device, run, lambda: nn.Sequential(mlp(2), Slope(), mlp(2)))

    def test_the_users_hooks_win(self, device):
        def run(model, optimizer, _):
            for around in (model, model[3]):
                packed = []

                def pack(tensor, packed=packed):
                    packed.append(tensor.shape)
                    return tensor.detach().clone()

                def forward(inputs, original=around.forward):
                    with torch.autograd.graph.saved_tensors_hooks(pack, lambda copy: copy):
                        return original(inputs)

                around.forward = forward
                steps(model, optimizer)
                del around.forward
                yield len(packed)
            with torch.autograd.graph.save_on_cpu():
                steps(model, optimizer)

        like_plain(device, run)

    def test_compiled_blocks(self, device):
        def build():
            model = mlp(3)
            for index, block in enumerate(model):
                model[index] = torch.compile(block)
            return model

        torch.compiler.reset()
        like_plain(device, lambda model, optimizer, _: steps(model, optimizer), build)

    def test_backward_on_another_thread_and_after_close(self, device):
        def run(model, optimizer, rt):
            thread = threading.Thread(target=mlp_loss(model).backward)
            thread.start()
            thread.join()
            loss = mlp_loss(model)
            with contextlib.suppress(AttributeError):
                rt.close()
            loss.backward()

        def build():
            return mlp().to(TORCH_DEVICE)

        like_plain(device, run, build)

    @pytest.mark.gpu
    def test_a_forward_on_a_stream_of_the_users(self, device):
        def run(model, optimizer, _):
            side = torch.cuda.Stream()
            for _ in range(3):
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    loss = mlp_loss(model, 4096)
                torch.cuda.current_stream().wait_stream(side)
                loss.backward()
                optimizer.step()

        like_plain(device, run)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_nothing_leaks(reentrant):
    device = twinmem.Device(DEVICE)
    model = llama()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    optimizer = sgd(model)
    levels = []
    with stressed(twinmem.manage(model, optimizer, device, policy=EvictAll())) as rt:
        for _ in range(8):
            llama_loss(model)
            with torch.autocast(TORCH_DEVICE.type):
                llama_loss(model).backward(retain_graph=reentrant is not True)
            optimizer.step()
            optimizer.zero_grad()
            rt.suspend()
            gc.collect(1)
            last = rt.last_iteration
            levels.append((device.allocated_bytes, last.peak_host_bytes, len(rt.trace.tensors)))
    assert levels[-1] == levels[4]


def test_an_unknown_mode_is_refused(device):
    with pytest.raises(twinmem.InvalidArgumentError, match='"auto" or "resident", not \'host\''):
        twinmem.manage(mlp(), device=device, activations="host")
