"""Random training programs, and a way to run one with or without twinmem.

To cover a new feature, add a method `do_NAME` to `Run` and its arguments to `ACTIONS`.
"""

import contextlib
import copy
import dataclasses
import io
import tempfile
import threading

import pytest
import torch
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import twinmem
from support import DEVICE, ON_GPU, TORCH_DEVICE, snapshot
from twins import EvictAll, stressed

WIDTH, ROWS = 32, 4
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9, foreach=True),
    "adamw": lambda weights: torch.optim.AdamW(weights, lr=0.01),
    "fused": lambda weights: torch.optim.AdamW(weights, lr=0.01, fused=True),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, lr=0.001, foreach=True),
    "twinmem": lambda weights, **options: twinmem.optim.AdamW(
        weights, lr=0.01, max_grad_norm=0.5, **options
    ),
    "twinmem 8-bit": lambda weights, **options: twinmem.optim.AdamW8bit(
        weights, lr=0.01, max_grad_norm=0.5, **options
    ),
}

shrink = torch.compile(lambda weight: weight.mul_(0.75).add_(0.01), dynamic=False)
penalty = torch.compile(lambda weight: (weight.float() * 0.1).square().sum(), dynamic=False)


class Planned(Exception):
    pass


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        # A wide block is large enough for 8-bit state, and its last block of that is short.
        inner = 4 * WIDTH + 1 if kind == "wide" else WIDTH
        self.first = nn.Linear(WIDTH, inner, bias=kind != "bare")
        self.second = {
            "wide": lambda: nn.Linear(inner, WIDTH),
            "norm": lambda: nn.LayerNorm(WIDTH),
            "batch_norm": lambda: nn.BatchNorm1d(WIDTH),
        }.get(kind, nn.Identity)()
        self.first.requires_grad_(kind != "frozen")

    def forward(self, x):
        return x + self.second(self.first(x).tanh())


class Net(nn.Module):
    def __init__(self, kinds):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(map(Block, kinds))
        for block in self.blocks:
            if block.kind == "tied":
                block.first.weight = self.stem.weight

    def forward(self, x, skipped=None, fail=None):
        x = self.stem(x)
        if fail == "backward":
            x.register_hook(lambda _: raise_planned())
        for index, block in enumerate(self.blocks):
            if index != skipped:
                reentrant = {"redo": False, "reenter": True}.get(block.kind)
                x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        if fail == "forward":
            raise_planned()
        return x.float().square().mean()


def raise_planned():
    raise Planned


@dataclasses.dataclass(frozen=True)
class Program:
    blocks: list
    dtype: torch.dtype
    optimizer: str
    #: The limit, in sizes of the largest weight in fp32.
    limit: float
    policy: str
    cpu_share: float
    actions: list
    #: Whether each activation is placed and each result kept, as in a large model.
    stress: bool = False
    autocast: bool = False
    #: Whether the host holds only a few tensors, and a disk the others.
    disk: bool = False


index = st.integers(0, 20)
train = st.fixed_dictionaries(
    {
        "passes": st.integers(1, 2),
        "skipped": st.none() | st.integers(0, 4),
        "clear": st.sampled_from(["to None", "to zero"]),
        "extra": st.sampled_from([None, "clip", "compiled penalty"]),
        "beside": st.sampled_from([None, "reader", "forward", "saver"]),
    }
)
ACTIONS = {
    "train": train,
    "evaluate": st.just({}),
    "read": st.fixed_dictionaries({"how": st.sampled_from(["sum", "state_dict", "pickle"])}),
    "write": st.fixed_dictionaries(
        {"which": index, "how": st.sampled_from(["op", "view", "data", "assign", "compiled"])}
    ),
    "fail": st.fixed_dictionaries({"where": st.sampled_from(["forward", "backward"])}),
    "run_out": st.fixed_dictionaries({"free": st.integers(0, 8)}),
    "go_back": st.fixed_dictionaries({"how": st.sampled_from(["files", "dicts", "state first"])}),
    "interrupt": st.fixed_dictionaries(
        {"by": st.sampled_from(["evaluate", "forward", "suspend", "crowd", "write", "backward"])}
    ),
    "suspend": st.just({}),
    "reopen": st.just({}),
}
action = st.one_of([st.tuples(st.just(name), options) for name, options in ACTIONS.items()])
kinds = ["plain", "bare", "wide", "norm", "batch_norm", "tied", "frozen", "redo", "reenter"]
programs = st.builds(
    Program,
    blocks=st.lists(st.sampled_from(kinds), min_size=1, max_size=5),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    optimizer=st.sampled_from(["twinmem", "twinmem 8-bit", *OPTIMIZERS]),
    limit=st.sampled_from([6, 7.5, 12, 100]),
    policy=st.sampled_from(["auto", "lru", "cpu", "gemini", "evict all"]),
    cpu_share=st.sampled_from([0, 0.5, 1]),
    actions=st.lists(st.tuples(st.just("train"), train) | action, min_size=3, max_size=10),
    stress=st.booleans(),
    autocast=st.sampled_from([False, False, True]),
    disk=st.sampled_from([False, False, True]),
)


class Run:
    """One run of a program. `seen` collects all that the program could observe."""

    def __init__(self, program, limited):
        torch.manual_seed(0)
        self.program, self.limited = program, limited
        self.model = Net(program.blocks).to(TORCH_DEVICE, program.dtype)
        self.deferred = program.optimizer.startswith("twinmem")
        options = {"cpu_share": program.cpu_share if limited else 0} if self.deferred else {}
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = OPTIMIZERS[program.optimizer](trained, **options)
        self.device = twinmem.Device(DEVICE, capacity=None if ON_GPU else "4MiB")
        self.largest = 4 * max(weight.numel() for weight in self.model.parameters())
        self.seen = []
        self.rt = None
        self.open()

    def open(self):
        limits = {}
        if self.limited:
            # A second thread's forward pins a block beside those of the training thread.
            threads = any(options.get("beside") for _, options in self.program.actions)
            limit = int((self.program.limit + 3 * threads) * self.largest)
            policy = EvictAll() if self.program.policy == "evict all" else self.program.policy
            limits = {"model_data_limit": limit, "policy": policy}
            if self.program.disk:
                # An update on the CPU has a weight, its gradient and its state on the host.
                host_limit = (6 if self.deferred else 2) * (self.largest + 2048)
                limits |= {"host_limit": host_limit, "disk": tempfile.gettempdir()}
        # Outside a runtime, twinmem's AdamW cannot see which elements a write has changed.
        if self.limited or self.deferred:
            self.rt = twinmem.manage(self.model, self.optimizer, self.device, **limits)
        if self.limited and self.program.stress:
            stressed(self.rt)

    def play(self):
        try:
            for name, options in self.program.actions:
                getattr(self, f"do_{name}")(**options)
            self.seen.append(snapshot(self.model, self.optimizer))
        finally:
            if self.rt:
                self.rt.close()
        return [*self.seen, snapshot(self.model, self.optimizer)]

    def batch(self):
        return torch.randn(ROWS, WIDTH).to(TORCH_DEVICE, self.program.dtype)

    def forward(self, *arguments):
        with torch.autocast(TORCH_DEVICE.type, torch.bfloat16, self.program.autocast):
            return self.model(self.batch(), *arguments)

    def do_train(self, passes=1, skipped=None, clear="to None", extra=None, beside=None):
        with self.thread(beside if self.limited else None):
            for _ in range(passes):
                loss = self.forward(skipped)
                if extra == "compiled penalty":
                    loss = loss + penalty(self.model.stem.weight)
                loss.backward()
            if extra == "clip":
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=clear == "to None")
        self.seen.append({"loss": loss.detach().cpu()})

    @contextlib.contextmanager
    def thread(self, job):
        if job is None:
            yield
            return
        stop, errors = threading.Event(), []
        inputs = torch.ones(ROWS, WIDTH).to(TORCH_DEVICE, self.program.dtype)

        def work(folder):
            while not stop.wait(0.0002):
                if job == "reader":
                    _ = len(self.optimizer.state), self.rt.totals.stall_seconds
                    _ = self.model.stem.weight.sum().item()
                elif job == "forward":
                    self.model.blocks[-1].first(self.model.stem(inputs))
                else:
                    self.rt.save(folder)

        def guarded():
            try:
                with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
                    work(folder)
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=guarded)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        if errors:
            raise errors[0]

    def do_evaluate(self):
        with torch.no_grad():
            self.seen.append({"evaluation": self.model.eval()(self.batch()).cpu()})
        self.model.train()

    def do_read(self, how):
        weights = dict(self.model.named_parameters())
        if how == "sum":
            weights = {name: weight.sum() for name, weight in weights.items()}
        elif how == "state_dict":
            weights = self.model.state_dict()
        else:
            torch.save(weights, file := io.BytesIO())
            weights = torch.load(io.BytesIO(file.getvalue()))
        self.seen.append({k: v.detach().to("cpu", copy=True) for k, v in weights.items()})

    @torch.no_grad()
    def do_write(self, which, how):
        weights = list(self.model.parameters())
        weight = weights[which % len(weights)]
        if how == "compiled":
            shrink(self.model.stem.weight)
        elif how == "assign":
            weight.data = weight * 0.5
        else:
            {"op": weight, "view": weight.view(-1)[::2], "data": weight.data}[how].mul_(0.5)

    def do_fail(self, where):
        with pytest.raises(Planned):
            self.model(self.batch(), fail=where).backward()
        self.optimizer.zero_grad()

    def do_run_out(self, free):
        """Other data fills the device during a step and a read. The step is then called again."""
        self.model(self.batch()).backward()
        stepped = False
        with self.crowded(free), contextlib.suppress(torch.OutOfMemoryError):
            self.optimizer.step()
            stepped = True
        if not stepped:
            self.optimizer.step()
        self.optimizer.zero_grad()
        with self.crowded(free):
            self.do_read("state_dict")

    @contextlib.contextmanager
    def crowded(self, free):
        other = []
        if self.limited and not ON_GPU:
            if free % 2:
                self.rt.suspend()
            movable = self.rt.model_bytes("device") - sum(b.nbytes for b in self.model.buffers())
            room = self.device.capacity - self.device.allocated_bytes + movable
            with self.device.scope():
                other.append(torch.empty(room - 256 - free * self.largest // 2, dtype=torch.uint8))
        try:
            yield
        finally:
            other.clear()

    def do_go_back(self, how):
        """Saves, trains on, and loads."""
        if how == "files" and self.rt:
            with tempfile.TemporaryDirectory() as folder:
                self.rt.save(folder)
                self.do_train()
                self.rt.load(folder)
            return
        saved = [(each, copy.deepcopy(each.state_dict())) for each in (self.model, self.optimizer)]
        random = torch.get_rng_state()
        self.do_train()
        for each, state in reversed(saved) if how == "state first" and self.limited else saved:
            each.load_state_dict(state)
        torch.set_rng_state(random)

    def do_interrupt(self, by):
        """Something else happens between a forward and its backward."""
        loss = self.forward()
        if by == "forward":
            loss = loss + self.forward()
        elif by == "crowd":
            with self.crowded(8):
                pass
        elif by == "write":
            self.do_write(-2, "data")
        elif by == "backward":
            loss.backward(retain_graph=True)
        else:
            getattr(self, f"do_{by}")()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def do_suspend(self):
        if self.rt:
            self.rt.suspend()

    def do_reopen(self):
        if self.rt:
            self.rt.close()
            self.open()
