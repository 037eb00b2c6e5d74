"""The log on standard error."""

import logging
import time

_ROOT = logging.getLogger("ggtool")


class _Formatter(logging.Formatter):
    has_timestamps = False

    def format(self, record: logging.LogRecord) -> str:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created)) + f".{int(record.msecs):03} "
        level = f"{record.levelname.lower()}: " if record.levelno != logging.INFO else ""
        # Messages quote names from files, which must not steer the terminal.
        text = "".join(
            char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in super().format(record)
        )
        return when * self.has_timestamps + level + text


_FORMATTER = _Formatter()


def start_log() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_FORMATTER)
    _ROOT.addHandler(handler)
    _ROOT.setLevel(logging.INFO)


def configure_log(is_verbose: bool, has_timestamps: bool) -> None:
    _FORMATTER.has_timestamps = has_timestamps
    if is_verbose:
        from ggtool.measure.facts import machine_facts

        _ROOT.setLevel(logging.DEBUG)
        _ROOT.debug("%s", "; ".join(f"{name} {value}" for name, value in machine_facts().items()))
