"""`jax-xhost serve` and `pull`, used as from a shell."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

import jax_xhost
from harness import MIB, eventually, over
from harness.group import free_address
from harness.member import SECRET
from jax_xhost.cli import _ls, _secret, main
from jax_xhost.cli._arguments import CommandError
from jax_xhost.cli._checkpoints._format import DTYPES
from jax_xhost.cli._checkpoints._reading import Checkpoint

COMMAND = [sys.executable, "-m", "jax_xhost"]
ENV = os.environ | {"JAX_XHOST_SECRET": SECRET}
INDEX = "model.safetensors.index.json"
ODD_NAME = 'odd/"\x1b[2J\n é'


def random_bits(dtype, shape, seed=0):
    size = int(np.prod(shape)) * dtype.itemsize
    data = np.random.default_rng(seed).integers(2 if dtype.kind == "b" else 256, size=size)
    return data.astype(np.uint8).view(dtype).reshape(shape)


def save_sharded(folder):
    """Every dtype, with any bits: NaNs with payloads, for example."""
    shards = {
        "model-00001-of-00002.safetensors": {
            f"h.{code}": random_bits(dtype, (3, 5)) for code, dtype in DTYPES.items()
        },
        "model-00002-of-00002.safetensors": {
            "scalar": random_bits(DTYPES["BF16"], ()),
            "empty": random_bits(DTYPES["F32"], (0, 4)),
            ODD_NAME: random_bits(DTYPES["BF16"], (256, 1024)),
        },
    }
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    homes = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}, indent=2))
    return [folder / file for file in shards]


def tensors_in(*files):
    """The dtype, shape and bytes of each, by name, as the library reads them."""
    found = (safetensors.deserialize(Path(file).read_bytes()) for file in files)
    return {name: tensor for each in found for name, tensor in each}


@contextlib.contextmanager
def serving(path, *options):
    """Yields the server's address and its process id."""
    command = [*COMMAND, "serve", path, "--listen", "127.0.0.1:0", *options]
    with subprocess.Popen(command, env=ENV, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r" on (\S+): ", server.stdout.readline())[1], server.pid
            server.send_signal(signal.SIGTERM)
            assert server.wait(60) == 0
        finally:
            server.kill()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The address at which a sharded checkpoint is version 12, and its files."""
    folder = tmp_path_factory.mktemp("sharded")
    files = save_sharded(folder)
    with serving(folder, "--version", "12") as (address, _):
        yield address, files


def pull(*args, before=()):
    command = [*before, *COMMAND, "pull", *map(str, args)]
    return subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=120)


@pytest.fixture
def refusal(capsys, monkeypatch):
    """Runs a command that must fail before it starts JAX, and returns its one line."""
    monkeypatch.setenv("JAX_XHOST_SECRET", SECRET)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)  # This process is pytest's.

    def run(*args, status=1):
        assert main(list(map(str, args))) == status
        output = capsys.readouterr()
        [line] = output.err.splitlines()
        assert line.isprintable() and not output.out
        return line

    return run


def test_a_sharded_checkpoint_comes_back_bit_for_bit(served, tmp_path):
    address, files = served
    (output := tmp_path / "out.safetensors").write_text("an earlier one")
    output.chmod(0o640)
    done = pull(address, output, "--at-least", 12)
    assert (done.returncode, done.stderr) == (0, "") and "version 12" in done.stdout
    assert tensors_in(output) == tensors_in(*files)
    assert list(tmp_path.iterdir()) == [output] and output.stat().st_mode & 0o777 == 0o640


def test_only_takes_the_paths_with_that_start(served, tmp_path):
    assert pull(served[0], tmp_path / "out", "--only", "h.I").returncode == 0
    assert set(tensors_in(tmp_path / "out")) == {"h.I8", "h.I16", "h.I32", "h.I64"}
    done = pull(served[0], tmp_path / "out", "--only", "h.i")
    assert done.returncode == 1 and "no path of version 12 starts with 'h.i'" in done.stderr
    assert len(tensors_in(tmp_path / "out")) == 4


@over("link")
def test_host_values_and_keys_outlive_their_trainer(pair, tmp_path):
    values = {"step": 2**70, "lr": 1e-3, "run": ODD_NAME, "blob": b"\xff", "z": 1j, "ok": True}
    values |= {"best": -np.inf, "cursor": np.array([2**40, 1]), "loss": np.float64(0.1)}
    values |= {"names": np.array(["a", "bc"]), "day": np.datetime64("2020-01-02")}

    @pair.run
    def _(me):
        if me.job == 1:
            return
        with jax_xhost.Publisher("127.0.0.1:0", secret=SECRET) as publisher:
            others = {"rng": [jax.random.key(3)], "w": jax.numpy.ones(2), "act": np.tanh}
            publisher.publish(values | others, version=9)
            assert pull(publisher.address, tmp_path / "state").returncode == 0
            publisher.publish({"small": jax.numpy.zeros(2, "int4")}, version=10)
            [line] = pull(publisher.address, tmp_path / "state").stderr.splitlines()
            assert "'small' has dtype int4, which safetensors lacks" in line
        with safetensors.safe_open(tmp_path / "state", "numpy") as file:
            assert file.metadata()["step"] == str(2**70) and file.keys() == [
                "cursor",
                "loss",
                "rng/0",
                "w",
            ]
            assert file.metadata()["best"] == '"-inf"'
        with (
            serving(tmp_path / "state") as (address, _),
            jax_xhost.Subscriber(address, secret=SECRET) as subscriber,
        ):
            got = (fetch := subscriber.fetch()).result()
        assert fetch.version == 9 and jax.random.key_data(got.pop("rng/0")).tolist() == [0, 3]
        assert isinstance(got.pop("w"), jax.Array)
        assert {k: repr(v) for k, v in got.items()} == {k: repr(v) for k, v in values.items()}


def test_serve_needs_the_memory_of_its_file_once(served, tmp_path):
    def peak(path):
        with serving(path) as (_, pid):
            status = Path(f"/proc/{pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024

    save_file({"one": np.zeros(128 * MIB, DTYPES["BF16"])}, tmp_path / "large")
    assert 200 * MIB < peak(tmp_path / "large") - peak(served[1][1]) < 1.2 * 256 * MIB


def test_a_file_that_is_replaced_after_its_header_was_read_is_refused(tmp_path):
    for name, value in ("old", 0.0), ("new", 1.0):
        save_file({"w": np.full(4, value)}, tmp_path / name)
    checkpoint = Checkpoint(tmp_path / "old")
    (tmp_path / "new").replace(tmp_path / "old")
    with pytest.raises(CommandError, match="has changed while it was being read"):
        checkpoint.load()


def test_a_pull_that_is_terminated_leaves_nothing(served, tmp_path):
    command = [*COMMAND, "pull", served[0], tmp_path / "out", "--at-least", "13"]

    def is_waiting():
        subscribers = _ls.ask(served[0], SECRET).subscribers
        return any(each.name.endswith(f":{waiting.pid}") and each.fetches for each in subscribers)

    with subprocess.Popen(command, env=ENV) as waiting:
        try:
            eventually(is_waiting, timeout=60, interval=0.05)
            assert list(tmp_path.iterdir())
        finally:
            waiting.terminate()
    assert waiting.returncode == 128 + signal.SIGTERM and not list(tmp_path.iterdir())


def test_a_full_disk_leaves_the_earlier_output_whole(served, tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "mount", "-t", "tmpfs", "tmpfs", tmp_path]).returncode:
        pytest.skip("this user can mount no small file system")
    script = """
        mount -t tmpfs -o size=64k tmpfs "$0" && cd "$0" && echo earlier > out
        "$@"; echo "$? $(ls -A) $(cat out)"
    """
    done = pull(served[0], "out", before=[*unshare, "sh", "-c", script, tmp_path])
    [line] = done.stderr.splitlines()
    assert "cannot write out, which is unchanged" in line and "No space left on device" in line
    assert done.stdout == "1 out earlier\n"


@pytest.mark.parametrize("command", ["ls", "pull"])
def test_a_wrong_secret_and_nobody_listening(served, refusal, monkeypatch, tmp_path, command):
    (earlier := tmp_path / "out").write_text("earlier")
    more = [earlier] * (command == "pull")
    assert re.search(r"no publisher answers .*refused", refusal(command, free_address(), *more))
    assert "port" in refusal(command, "localhost", *more, status=2)
    monkeypatch.setenv("JAX_XHOST_SECRET", SECRET + "!")
    assert f"{served[0]} has another secret" in refusal(command, served[0], *more)
    monkeypatch.delenv("JAX_XHOST_SECRET")
    assert "set JAX_XHOST_SECRET" in refusal(command, served[0], *more, status=2)
    assert list(tmp_path.iterdir()) == [earlier] and earlier.read_text() == "earlier"


def test_an_output_that_cannot_be_written_is_refused_first(refusal, tmp_path):
    assert "No such file" in refusal("pull", free_address(), tmp_path / "missing" / "out")
    assert "not a regular file" in refusal("pull", free_address(), tmp_path)


def write_index(homes):
    return lambda folder, files: (folder / INDEX).write_text(json.dumps({"weight_map": homes}))


DAMAGE = {
    "00002.* is truncated": lambda _, files: os.truncate(files[1], 5000),
    "00001.* is truncated": lambda _, files: os.truncate(files[0], 3),
    "shard 'model-00002.* is missing": lambda _, files: files[1].unlink(),
    "2 files named .* no index": lambda folder, _: (folder / INDEX).unlink(),
    "one of several shards": lambda folder, files: ((folder / INDEX).unlink(), files[1].unlink()),
    "is in both": lambda _, files: save_file(
        {name: np.zeros(1) for name in [*tensors_in(files[1]), "h.I8"]}, files[1]
    ),
    "is not JSON": lambda folder, _: os.truncate(folder / INDEX, 50),
    "has no .weight_map": write_index({"a": 1}),
    "outside its folder": write_index({"a": "../model.safetensors"}),
    r"x1b.* is missing": write_index({"a": ODD_NAME}),
    r"puts .*x1b.* lacks it": write_index({ODD_NAME: "model-00001-of-00002.safetensors"}),
}


@pytest.mark.parametrize("complaint", DAMAGE)
def test_a_damaged_checkpoint_is_explained(refusal, tmp_path, complaint):
    DAMAGE[complaint](tmp_path, save_sharded(tmp_path))
    assert re.search(complaint, refusal("serve", tmp_path, "--listen", "127.0.0.1:0"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_windows_has_saved_is_read(tmp_path, encoding):
    save_sharded(tmp_path)
    size, index = Checkpoint(tmp_path).size, tmp_path / INDEX
    index.write_text(index.read_text(), encoding, newline="\r\n")
    assert Checkpoint(tmp_path).size == size > 0


@pytest.mark.parametrize("text", ["{}", "{}\n", "\ufeff{}\r\n", "\n {} \n\n"])
def test_a_secret_file_is_read_however_its_line_ends(tmp_path, text):
    (tmp_path / "secret").write_bytes(text.format(SECRET).encode())
    assert _secret.read(tmp_path / "secret") == SECRET


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (SECRET.encode("utf-16"), "is not UTF-8"),
        (SECRET.encode("utf-16-le"), "control characters"),
        (f"# ours\n{SECRET}".encode(), "several lines"),
        (b"short\n", "has 5 characters"),
        (b"x" * 5000, "over 4096"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_secret_file_is_explained_and_not_shown(refusal, tmp_path, content, complaint):
    (tmp_path / "secret").write_bytes(content)
    line = refusal("ls", free_address(), "--secret-file", tmp_path / "secret", status=2)
    assert complaint in line and SECRET not in line
