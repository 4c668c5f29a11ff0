"""A server that has imported torch, and forks the `abreast` command on request. That saves seconds a test."""

import ctypes
import json
import os
import signal
import socket
import sys
from importlib import import_module


def serve(requests):
    """Returns in a forked child that is ready to be the command."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, 1 << 20, 4)
        if not message:
            os._exit(0)
        if os.fork() == 0:
            requests.close()
            return become(json.loads(message), *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def become(request, answers, *streams):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if command := os.fork():
        for stream in streams:
            os.close(stream)
        os.write(answers, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(command, 0)[1]))
        os._exit(0)
    os.setsid()
    os.write(answers, b"%d\n" % os.getpid())
    os.close(answers)
    for target, stream in enumerate(streams):
        os.dup2(stream, target)
        os.close(stream)
    if request["namespace"]:
        with open(f"/run/netns/{request['namespace']}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv = ["abreast", *request["arguments"]]


if __name__ == "__main__":
    import_module("abreast.launch.job")
    import_module("abreast.launch.worker.forking").preload(
        "abreast.training.start",
        "abreast.check.probe",
        "abreast.backend.group",
        "abreast.launch.cluster.rendezvous_client",
    )
    import_module("abreast.check.output")
    serve(socket.socket(fileno=int(sys.argv[1])))
    import_module("abreast.cli").main()
