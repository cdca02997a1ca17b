"""Tests that a folder holds one policy, and that an export leaves the user's own files alone."""

import errno
import shutil
from pathlib import Path

import pytest

import caffepg
from caffepg import files
from caffepg.interop.export import export
from tests import toys
from tests.helpers import INPUT, ROOT, dense, refused, written

OUT = Path("out")
PLAIN = {"deploy.prototxt", "deploy.caffemodel", "manifest.json"}


@pytest.fixture
def policy():
    net = written(INPUT + dense("logits", "obs"))
    return caffepg.Agent(toys.Sign, net=net, outputs=["policy"]).policy


def contents():
    return {path.name: path.read_bytes() for path in OUT.glob("[!.]*")}


def test_an_earlier_exports_other_files_are_removed_with_a_warning(policy, caplog):
    export(policy, OUT, onnx=True)
    export(policy, OUT)
    assert contents().keys() == PLAIN and "removed out/policy.onnx" in caplog.text


def test_the_first_releases_export_is_replaced_and_other_files_stay(policy):
    shutil.copytree(ROOT / "tests" / "fixtures" / "release_0_1" / "export", OUT)
    for name in ("policy.onnx", "notes.txt"):
        written("mine", OUT / name)
    before = contents()
    export(policy, OUT)
    after = contents()
    assert {name for name, data in before.items() if data != after[name]} == PLAIN
    # That release kept no checksums, so its files may have been edited.
    assert all(after[name.replace(".", ".edited.")] == before[name] for name in PLAIN)


@pytest.mark.parametrize("name", [*sorted(PLAIN), "policy.onnx"])
def test_a_users_own_file_is_not_overwritten(policy, name):
    written(INPUT, OUT / name)
    with refused(name, "not from an earlier export"):
        export(policy, OUT, onnx=name == "policy.onnx")
    assert contents() == {name: INPUT.encode()}


def test_a_full_disk_leaves_the_earlier_export_whole(policy, monkeypatch):
    shutil.copytree(ROOT / "tests" / "fixtures" / "release_0_1" / "export", OUT)
    before, write = contents(), files.write_synced

    def filling(path, data):
        if "manifest" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data)

    monkeypatch.setattr(files, "write_synced", filling)
    with refused("No space left"):
        export(policy, OUT)
    assert contents() == before
