import contextlib
import json
import subprocess
import sys

import pytest

import cuquant
from cuquant import formats
from cuquant._cli import main
from cuquant._runtime.dtypes import BFLOAT16
from cuquant.bench import peers, runner, timing
from cuquant.bench.cases import cases
from cuquant.bench.targets import OURS, Target
from cuquant.bench.workload_dequantize import Dequantize
from cuquant.bench.workload_matmul import Linear, MatmulInt4
from tests.bench.fakes import EmulatedDevice
from tests.emulator import emulated_gpu

LINEAR = Linear(1, (16, 128), formats.Int4(), dtype=BFLOAT16)


@pytest.fixture(autouse=True)
def _small_cases(monkeypatch):
    table = [
        Dequantize(formats.NF4(), (16, 128), dtype=BFLOAT16, target_share=0.9),
        MatmulInt4(1, (16, 128), dtype=BFLOAT16),
        LINEAR,
    ]
    for module in (runner, peers):
        monkeypatch.setattr(module, "cases", lambda gpu, ops: [case for case in table if case.op in ops])
    monkeypatch.setattr(timing, "_HOST_COPY_BYTES", 1 << 16)


def test_version_as_a_module():
    done = subprocess.run([sys.executable, "-m", "cuquant", "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"cuquant {cuquant.__version__}\n"


def test_no_arguments_print_the_help(capsys):
    assert main([]) == 0
    assert "doctor" in capsys.readouterr().out


def test_without_a_gpu_it_says_that_the_timings_are_a_cpus_and_why(no_gpu, tmp_path, capsys):
    no_gpu()
    assert main(["bench", "--op", "dequantize", "--peers", "--json", str(tmp_path / "out.json")]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert text.startswith("These are CPU timings of the NumPy path. No GPU is used: there is no NVIDIA driver")
    assert "target" not in text
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["gpu"], [row["op"] for row in saved["rows"]]) == (None, ["dequantize"])
    assert "unfinished" not in saved


def test_op_selects_rows_of_the_table(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(runner, "cases", cases)
    monkeypatch.setattr(timing, "_MOST_SAMPLES", 1)
    assert main(["bench", "--device", "cpu", "--op", "relu", "--op", "add", "--json", str(tmp_path / "out.json")]) == 0
    assert [row["op"] for row in json.loads((tmp_path / "out.json").read_text())["rows"]] == ["add", "add", "relu"]
    assert "add saturating" in capsys.readouterr().out


def test_on_a_cpu_a_missing_peer_is_listed_unasked(monkeypatch, capsys):
    monkeypatch.setattr(peers, "cases", cases)
    monkeypatch.setattr(peers, "find_spec", lambda module: None)
    assert main(["bench", "--device", "cpu"]) == 0
    assert "Peer bitsandbytes: not installed (pip install bitsandbytes)." in capsys.readouterr().out


def test_a_wrong_result_fails_the_command_but_not_the_other_rows(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(cuquant, "dequantize", lambda w, out: out.fill(1) or out)
    assert main(["bench", "--device", "cpu", "--json", str(tmp_path / "out.json")]) == 1
    assert "1 of 3 cases failed" in capsys.readouterr().err
    assert ["us" in row for row in json.loads((tmp_path / "out.json").read_text())["rows"]] == [False, True, True]


@contextlib.contextmanager
def benchmark_on_emulator(arch, monkeypatch):
    with emulated_gpu(arch) as gpu:
        device = EmulatedDevice(gpu)
        device.current, device.copy_bandwidth, device.release_memory = contextlib.nullcontext, lambda: 1e9, lambda: None
        monkeypatch.setattr(runner, "CupyDevice", lambda index: device)
        yield gpu


def test_relative_targets_reach_the_text_and_the_json_even_of_a_stopped_run(monkeypatch, tmp_path, capsys):
    def stop(report, commands, progress, limits):
        progress(report, "peers")
        raise KeyboardInterrupt

    goals = [Target("itself", LINEAR, 1.0, (OURS,), LINEAR), Target("a peer", LINEAR, 1.0, ("Humming",), LINEAR)]
    monkeypatch.setattr(runner, "TARGETS", goals)
    monkeypatch.setattr("cuquant.bench.measure._EAGER_CALLS", 1)
    monkeypatch.setattr(peers, "run_workers", stop)
    for flags in ([], ["--peers"]):
        with benchmark_on_emulator("sm_90", monkeypatch):
            assert (main(["bench", "--op", "linear", "--json", str(tmp_path / "out.json"), *flags]) != 0) == bool(flags)
        saved = json.loads((tmp_path / "out.json").read_text())
        assert [row["outcome"] for row in saved["targets"]] == ["met", "unmeasured"]
        assert ([row["op"] for row in saved["rows"]], "unfinished" in saved) == (["linear"], bool(flags))
    assert "Relative targets: 1 met, 0 missed, 1 unmeasured." in capsys.readouterr().out


@pytest.mark.parametrize(("arch", "targets"), [("sm_90", True), ("sm_80", False)])
def test_targets_are_shown_only_on_an_h100(arch, targets, monkeypatch, capsys):
    with benchmark_on_emulator(arch, monkeypatch) as gpu:
        assert main(["bench", "--op", "dequantize"]) == 0
    text = capsys.readouterr().out
    assert text.startswith(gpu.info.name)
    assert ("H100 targets: 1 of 1 met." in text) == targets


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["bench", "--op", "gemm"], 2, "--op must be dequantize, matmul_int4, qk_norm_rope, linear, attention, "),
        (["bench", "--device", "cuda:x"], 2, "--device must be auto, cpu, cuda or cuda:N, got 'cuda:x'"),
        (["bench", "--device", "cuda"], 1, "there is no NVIDIA driver. To mend it: install one"),
        (["bench", "--json", "no/such/folder/out.json"], 2, "cannot write --json"),
        (["bench", "--json"], 2, "--json"),
        (["bench", "--fast"], 2, "--fast"),
        (["benhc"], 2, "benhc"),
    ],
)
def test_a_bad_flag_gets_one_line(words, status, message, no_gpu, capsys):
    no_gpu()
    assert main(words) == status
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_a_device_that_does_not_exist(capsys):
    with emulated_gpu("sm_90"):
        assert main(["bench", "--device", "cuda:3"]) == 2
    assert "there is no device cuda:3: this machine has 1" in capsys.readouterr().err
