"""A method whose last rank sends itself the signal that the variable SIGNAL names, in step 2 or that of STEP."""

import os
import signal

import torch.distributed as dist

from tests.methods.own import Own

ARGUMENTS = ["train", "--method", "tests.cluster.signalling:Signalling"]


class Signalling(Own):
    def prepare(self, batch, micro_step):
        is_last_rank = dist.get_rank() == dist.get_world_size() - 1
        if "SIGNAL" in os.environ and is_last_rank and micro_step.step == int(os.environ.get("STEP", 2)):
            signal.raise_signal(signal.Signals[os.environ["SIGNAL"]])
        return batch
