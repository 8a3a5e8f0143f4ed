"""train.py under the stand-in: python -m tests.gpu.train [--noise STEPS] [--capability 9.0] mesh=2x4 precision=bf16"""

import argparse
import multiprocessing
import sys

import torch.distributed as dist

import colo.cli
from tests.gpu.stand_in import install


def main():
    parser = argparse.ArgumentParser(description=__doc__, add_help=False, allow_abbrev=False)
    parser.add_argument("--noise", type=float, default=1.0)
    parser.add_argument("--capability", default="9.0")
    options, arguments = parser.parse_known_args()
    major, _, minor = options.capability.partition(".")
    device = install(options.noise, (int(major), int(minor or 0)))
    _follow_the_world(device)
    # colo spawns ranks when it sees a GPU. Forked ones inherit this one.
    forking = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method=None: forking
    # cluster=local would time the pretend GPU, and cache the result as a real one's.
    if not any(argument.startswith("cluster=") for argument in arguments):
        arguments.append("cluster=h100")
    sys.argv[1:] = arguments
    colo.cli.main()


def _follow_the_world(device):
    start, end = dist.init_process_group, dist.destroy_process_group

    def start_and_join(*args, **kwargs):
        start(*args, **kwargs)
        device.join_ranks()

    def leave_and_end(group=None):
        if group is None:
            device.leave_ranks()
        end(group)

    dist.init_process_group, dist.destroy_process_group = start_and_join, leave_and_end


if __name__ == "__main__":
    main()
