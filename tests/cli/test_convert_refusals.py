"""What `cuquant convert` refuses, and that it then leaves every file as it was."""

import errno
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import cuquant
from cuquant._checkpoint.writing import Writer
from cuquant._cli import main
from tests.cli.models import LINEAR, complaint, model_tensors, output, snapshot, write_folder


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "parent" / "model", model_tensors(rng))
    save_file(model_tensors(rng), "one.safetensors")
    (tmp_path / "link").symlink_to("parent/model")
    (tmp_path / "twin.safetensors").symlink_to("one.safetensors")


@pytest.fixture
def refusal(capsys, tmp_path):
    def run(command, status=1):
        before = snapshot(tmp_path)
        line = complaint(capsys, "convert", *command.split(), status=status)
        assert snapshot(tmp_path) == before
        return line

    return run


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--format"),
        ("--format nf5", "must be bf16, f16"),
        ("--format gptq", "only decodes"),
        ("--format nf4 --option group_size=64", "it takes blocksize or nested"),
        ("--format bf16 --option nested", "it takes none"),
        ("--format nf4 --option blocksize=48", "power of two"),
        ("--format nf4 --option blocksize=big", "blocksize must be"),
        ("--format nf4 --option nested=maybe", "nested must be"),
    ],
)
def test_bad_flags(refusal, flags, cause):
    assert cause in refusal(f"one.safetensors out {flags}", status=2)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("one.safetensors out.gguf --format nf4", "needs a safetensors file"),
        ("one.safetensors out.SAFETENSORS --format q4_0", "needs a gguf file"),
        ("one.safetensors out --format codebook8", "no library"),
        ("one.safetensors out --format nf4 --keep up_pro", "no tensor to keep matches 'up_pro'"),
        ("one.safetensors out/ --format nf4", "name the file"),
        ("one.safetensors parent --format nf4 --overwrite", "is a folder"),
        ("parent/model one.safetensors/out --format nf4", "cannot make"),
    ],
)
def test_bad_requests(refusal, command, cause):
    assert cause in refusal(command)


@pytest.mark.parametrize(
    "paths",
    [
        "one.safetensors ./one.safetensors",
        "one.safetensors twin.safetensors",
        "twin.safetensors one.safetensors",
        "parent/model link",
        "link parent/model/inner",
        "link parent",
        "link .",
        "parent/model parent/model/new.safetensors",
        "parent/model/model.safetensors.index.json parent/model/inner",
        "parent/model/model.safetensors.index.json parent/model/model-00002-of-00002.safetensors",
    ],
)
def test_the_source_is_never_overwritten(refusal, paths):
    assert "overlaps the source" in refusal(f"{paths} --format nf4 --overwrite")


@pytest.mark.parametrize("source", ["one.safetensors", "parent/model"])
def test_overwriting_must_be_asked_for(refusal, capsys, source):
    output(capsys, "convert", source, "new/out", "--format", "nf4")
    assert "--overwrite" in refusal(f"{source} new/out --format fp4")
    output(capsys, "convert", source, "new/out", "--format", "fp4", "--overwrite")
    assert cuquant.load("new/out")[LINEAR[0]].format.name == "fp4"


def test_overwriting_a_folder_drops_old_shards_but_nothing_else(refusal, capsys, tmp_path, rng):
    old = write_folder(tmp_path / "out", model_tensors(rng), shards=3)
    (old / "thesis.tex").write_text("years of work")
    assert "thesis.tex" in refusal("link out --format nf4 --overwrite")
    (old / "thesis.tex").unlink()
    output(capsys, "convert", "link", "out", "--format", "nf4", "--overwrite")
    assert len(list(old.glob("*.safetensors"))) == 2


def test_an_empty_folder_may_be_filled(capsys, tmp_path):
    (tmp_path / "out").mkdir()
    assert "3 of 9" in output(capsys, "convert", "link", "out/", "--format", "nf4")


@pytest.mark.parametrize(("value", "format", "cause"), [(np.nan, "nf4", "finite"), (1e6, "f16", "too large")])
def test_a_value_that_the_format_cannot_hold(refusal, tmp_path, rng, value, format, cause):
    tensors = model_tensors(rng)
    tensors[LINEAR[-1]][3, 4] = value
    write_folder(tmp_path / "bad", tensors)
    line = refusal(f"bad out --format {format}")
    assert LINEAR[-1] in line
    assert cause in line


@pytest.mark.parametrize("source", ["one.safetensors", "parent/model"])
@pytest.mark.parametrize(("stop", "status"), [(OSError(errno.ENOSPC, "No space left"), 1), (KeyboardInterrupt(), 130)])
def test_a_full_disk_or_an_interrupt_leaves_the_old_result(capsys, monkeypatch, tmp_path, source, stop, status):
    output(capsys, "convert", source, "out", "--format", "nf4")
    before, add = snapshot(tmp_path), Writer.add

    def add_until_the_end(writer, name, tensor):
        if name == LINEAR[-1]:
            raise stop
        add(writer, name, tensor)

    monkeypatch.setattr(Writer, "add", add_until_the_end)
    assert main(["convert", source, "out", "--format", "fp4", "--overwrite"]) == status
    assert snapshot(tmp_path) == before


def test_a_terminal_gets_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    save_file({"[/b]\x07.weight": np.ones((2, 64), np.float32)}, "odd")
    assert main(["convert", "odd", "out", "--format", "nf4"]) == 0
    shown = capsys.readouterr().err
    assert "%" in shown
    assert r"[/b]\x07.weight" in shown
