"""Runs a function on several ranks: real processes, which meet on loopback."""

import atexit
import datetime
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import socket
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support import ON_GPU

PATIENCE_SECONDS = 120
GPUS = torch.cuda.device_count() if ON_GPU else 0
MOST_RANKS = min(max(GPUS, 2), 4) if ON_GPU else 4


def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "torchvision", "pytest"])
    return context


def _serve(rank, size, port, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if ON_GPU:
        torch.cuda.set_device(rank % GPUS)
    torch.use_deterministic_algorithms(True)
    patience = datetime.timedelta(seconds=PATIENCE_SECONDS)
    store = dist.TCPStore("127.0.0.1", port, timeout=patience)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=patience)
    groups = {}
    while (task := pipe.recv()) is not None:
        function, ranks, arguments = task
        try:
            if ranks not in groups:
                # NCCL cannot put two ranks on one GPU.
                backend = "nccl" if ranks <= GPUS else "gloo"
                groups[ranks] = dist.new_group(list(range(ranks)), patience, backend)
            pipe.send((True, function(groups[ranks], *arguments) if rank < ranks else None))
        except BaseException:
            pipe.send((False, f"rank {rank}:\n{traceback.format_exc()}"))
        if rank < ranks:
            gc.collect()


class World:
    """Processes that serve one test after another, since starting them is most of the cost."""

    def __init__(self, size=MOST_RANKS):
        self.size = size
        self._processes = []

    def _start(self):
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        context, self._pipes = _context(), []
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_start, args=(rank, self.size, port, theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def run(self, ranks, function, *arguments, dying=()):
        """The results of `function(group, *arguments)` on each rank. Those in `dying` give None."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, ranks, arguments))
        results = [None] * self.size
        waiting = [pipe for rank, pipe in enumerate(self._pipes) if rank not in dying]
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, PATIENCE_SECONDS)
                assert ready, "the ranks hang"
                for pipe in ready:
                    waiting.remove(pipe)
                    succeeded, result = pipe.recv()
                    assert succeeded, result
                    results[self._pipes.index(pipe)] = result
        except BaseException:
            self.stop()
            raise
        if dying:
            self.stop()
        return results[:ranks]

    def stop(self):
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.join()


def _start(*arguments):
    # What the fork server has loaded stays for good, and would slow every collection down.
    gc.freeze()
    _serve(*arguments)


_shared = World()
atexit.register(_shared.stop)


def on_ranks(ranks, function, *arguments, **options):
    if ranks > MOST_RANKS:
        pytest.skip(f"a GPU run has {MOST_RANKS} ranks")
    return _shared.run(ranks, function, *arguments, **options)


def example(name, folder="."):
    """Imports a script of docs/examples as if it had been started there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "docs" / "examples" / folder)
        return importlib.import_module(name)
