"""Plugins that give out at 100 tokens, each in its own way."""

import faulthandler
import os
import signal

import torch

from mixmatrix import register_mixer


class GivesOut(torch.nn.Linear):
    def __init__(self, dim):
        super().__init__(dim, dim)

    def forward(self, x):
        if x.shape[1] >= 100:
            self.give_out()
        return super().forward(x)


@register_mixer("greedy")
class Greedy(GivesOut):
    def give_out(self):
        torch.empty(2**29)


@register_mixer("killed")
class Killed(GivesOut):
    def give_out(self):
        os.kill(os.getpid(), signal.SIGKILL)


@register_mixer("crashes")
class Crashes(GivesOut):
    def give_out(self):
        faulthandler._sigsegv()


@register_mixer("raises")
class Raises(GivesOut):
    def give_out(self):
        raise ValueError("too <b>long</b>")
