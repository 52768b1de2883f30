"""Runs commands one after another, each under its own time limit, and keeps what they leave."""

import contextlib
import dataclasses
import os
import pathlib
import re
import signal
import subprocess
import tempfile
import time

GRACE = 5  # After an interrupt, the seconds for pytest to report the tests that it has run.
KEPT_BYTES = 1 << 20  # Of each stage's output, and of its NCCL logs.
TAIL_LINES = 25


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    seconds: float
    command: list[str]
    essential: bool = False  # If it does not pass, no later stage can.
    shown: bool = False  # Its output is the result, and goes into the summary.


def _shortened(data, size):
    if len(data) > size:
        data = data[: size // 2] + b"\n[...]\n" + data[-size // 2 :]
    return data.decode(errors="replace")


def _execute(command, seconds, env, log):
    """Returns the exit status, or None if time ran out. Its process group ends with it."""
    process = subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=subprocess.STDOUT,
        process_group=0,
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # A driver can hold a killed process.
            process.wait(GRACE)


def _verdict(status, output, cut_short):
    counts = re.findall(r"^=+ (.*) in [\d.]+s.* =+$", output, re.MULTILINE)
    detail = re.sub(r",? ?\d+ (deselected|warnings?)", "", counts[-1]) if counts else ""
    if status is None:
        return "OUT OF TIME" if cut_short else "HUNG", detail
    if counts and status in (0, 5) and "passed" not in detail:  # 5: pytest selected no test.
        return "skipped", detail
    return ("FAILED", detail or f"status {status}") if status else ("passed", detail)


class Record:
    """Three files, which are whole after every stage, however the run ends."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.summary, self.output, self.nccl = (
            folder / name for name in ("summary.txt", "stages.log", "nccl.log")
        )
        for path in self.summary, self.output, self.nccl:
            path.write_text("")

    def add(self, path, text):
        with path.open("a") as file:
            print(text, file=file)

    def say(self, text):
        self.add(self.summary, text)
        print(text, flush=True)


def run(stages, record, env, limit):
    """Returns whether every stage passed or was skipped, and at least one besides the build ran."""
    end, verdicts, obstacle = time.monotonic() + limit, [], None
    for stage in stages:
        start = time.monotonic()
        seconds = min(stage.seconds, end - start - GRACE)
        if obstacle or seconds <= 0:
            record.say(f"{stage.name:<15}NOT RUN     {obstacle or 'no time was left'}")
            verdicts.append("NOT RUN")
            continue
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
            nccl = {"NCCL_DEBUG": "INFO", **env, "NCCL_DEBUG_FILE": f"{scratch}/process-%p"}
            status = _execute(stage.command, seconds, nccl, log)
            log.seek(0)
            output = _shortened(log.read(), KEPT_BYTES)
            files = sorted(pathlib.Path(scratch).iterdir())
            for file in files:
                text = _shortened(file.read_bytes(), KEPT_BYTES // len(files))
                record.add(record.nccl, f"#### {stage.name}, {file.name}\n{text}")
        record.add(record.output, f"#### {stage.name}\n{output}")
        verdict, detail = _verdict(status, output, seconds < stage.seconds)
        took = time.monotonic() - start
        record.say(f"{stage.name:<15}{verdict:<12}{took:4.0f} s  {detail}".rstrip())
        if verdict.isupper():
            print(*output.splitlines()[-TAIL_LINES:], sep="\n", flush=True)
            obstacle = f"{stage.name} did not pass" if stage.essential else None
        elif stage.shown:
            record.say(output)
        if verdict != "passed" or not stage.essential:
            verdicts.append(verdict)
    return "passed" in verdicts and not any(verdict.isupper() for verdict in verdicts)
