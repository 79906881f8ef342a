"""Faults are recorded as well as raised, so that a test fails even if the product catches the error."""

_faults = []


class SimulatorError(RuntimeError):
    pass


def record_fault(message):
    _faults.append(message)


def raise_fault(message):
    record_fault(message)
    raise SimulatorError(message)


def take_faults():
    """Return the messages of the faults since the previous call."""
    messages = _faults.copy()
    _faults.clear()
    return messages
