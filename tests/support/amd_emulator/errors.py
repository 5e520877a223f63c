"""What the emulator reports."""


class EmulatorError(Exception):
    pass


class Unsupported(EmulatorError):
    """The kernel uses something that is not modelled."""


class MemoryFault(EmulatorError):
    """An access is misaligned, or leaves its tensor or the LDS that the kernel declared."""


class MissingWait(EmulatorError):
    """A register, or LDS, is used before an s_waitcnt has covered the load that fills it."""


class Race(EmulatorError):
    """Two waves use the same bytes of LDS with no barrier in between."""


def require(condition, what):
    if not condition:
        raise Unsupported(f"{what} is not modelled")
