"""Real jobs of several processes, forked from one that has imported torch once."""

import datetime
import multiprocessing
import os
import pickle
import socket
import sys
import time
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest import mock

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", "test_sharded", "loadstone._training.checkpointer", "s3fs"]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _join_torch(rank, size, port, patience):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    timeout = datetime.timedelta(seconds=patience)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timeout, size, rank)
    dist.barrier()


def _join_jax(rank, size, port, patience):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, size, rank, coordinator_bind_address=address)


def _run(runtime, place, environment, pipe, function, arguments):
    os.environ.update(environment)
    try:
        {"torch": _join_torch, "jax": _join_jax}[runtime](*place)
        outcome = True, function(place[0], *arguments)
    except BaseException:
        outcome = False, traceback.format_exc()
    pipe.send_bytes(pickle.dumps(outcome))  # by value, as torch would share a tensor's memory
    time.sleep(600)  # the others may still need this process, so the parent ends it


def _await_listener(port):
    """A rank that finds no server at once backs off for a second or more."""
    for _ in range(100):
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.01)


def launch(size, function, *arguments, runtime="torch", patience=60, hanging=()):
    """What `function(rank, *arguments)` returns on each rank; None for one that died or hangs."""
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()
    port, pipes, processes = free_port(), {}, []
    for rank in range(size):
        ours, theirs = _context.Pipe(duplex=False)
        place = rank, size, port, patience
        arguments_of_rank = runtime, place, dict(os.environ), theirs, function, arguments
        processes.append(_context.Process(target=_run, args=arguments_of_rank))
        processes[-1].start()
        if not rank:
            _await_listener(port)
        theirs.close()
        pipes[ours] = rank
    results = [None] * size
    try:
        while set(pipes.values()) - set(hanging):
            ready = wait(list(pipes), timeout=90)
            assert ready, f"ranks {sorted(pipes.values())} hang"
            for pipe in ready:
                rank = pipes.pop(pipe)
                try:
                    succeeded, results[rank] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    continue
                assert succeeded, f"rank {rank}: {results[rank]}"
    finally:
        for process in processes:
            process.kill()
            process.join()
    return results
