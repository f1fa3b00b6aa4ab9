"""The ways in which a learner's kernel fails."""

from llamalab._errors import LlamalabError


class KernelError(LlamalabError):
    """A kernel failed. After one of this very class, its process is replaced."""


class OutOfBounds(KernelError):
    pass


class DataRace(KernelError):
    pass


class BarrierMissed(KernelError):
    pass


class EndlessLoop(KernelError):
    pass


class WorkNotShared(KernelError):
    pass


class NotCoalesced(KernelError):
    pass
