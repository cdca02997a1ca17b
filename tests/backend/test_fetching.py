"""Tests the first installation of Caffe, against a local channel with two tiny packages."""

import hashlib
import io
import json
import platform
import shutil
import socket
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from caffepg.backend.binding import libcaffe
from caffepg.backend.install import cache
from tests.helpers import CAFFEPG, ENVIRON, ROOT, refused, shell, start

REAL_PINS = cache.pins()
PINS = ["caffe=1.0=a_0", "helper=2=b_1"]


def add_package(folder, pin):
    name, version, build = pin.split("=")
    record = {"name": name, "version": version, "build": build, "build_number": 0}
    record.update(subdir="linux-64", depends=["unsolvable"])
    paths = {"paths_version": 1, "paths": [{"_path": f"lib/{name}", "path_type": "hardlink"}]}
    contents = {"info/index.json": record, "info/paths.json": paths, f"lib/{name}": version}
    file = folder / f"{name}-{version}-{build}.tar.bz2"
    with tarfile.open(file, "w:bz2") as archive:
        for member, content in contents.items():
            data, header = json.dumps(content).encode(), tarfile.TarInfo(member)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    data = file.read_bytes()
    return file.name, {**record, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


@pytest.fixture
def channel(tmp_path, monkeypatch):
    for subdir, pins in {"linux-64": [*PINS, "helper=3=b_1"], "noarch": []}.items():
        folder = tmp_path / "channel" / subdir
        folder.mkdir(parents=True)
        index = {"info": {"subdir": subdir}, "packages": dict(add_package(folder, p) for p in pins)}
        (folder / "repodata.json").write_text(json.dumps(index))
    places = {"CAFFEPG_CHANNEL": (tmp_path / "channel").as_uri(), "CAFFEPG_CACHE": "my cache"}
    for name, value in places.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setitem(ENVIRON, name, value)
    monkeypatch.setattr(cache, "pins", lambda: PINS)
    return tmp_path / "channel"


def test_the_pins_are_those_of_environment_yml():
    text = (ROOT / "environment.yml").read_text()
    assert REAL_PINS[0].startswith("caffe=") and len(REAL_PINS) > 40
    assert all(f" {pin}\n" in text for pin in REAL_PINS)


def test_caffe_is_fetched_once_with_a_notice_and_needs_no_channel_afterwards(channel, capfd):
    prefix = cache.fetched()
    assert prefix.parent == Path("my cache").resolve()
    assert (prefix / "lib/helper").read_text() == '"2"'
    shown = capfd.readouterr().err
    assert "downloading 0 MB" in shown and "100%" in shown
    shutil.rmtree(channel)
    assert cache.fetched() == prefix


def test_an_interrupted_installation_does_not_count(channel):
    package = channel / "linux-64" / "helper-2-b_1.tar.bz2"
    whole = package.read_bytes()
    package.write_bytes(whole[:100])
    with refused("cannot fetch Caffe", "helper", "caffepg setup"):
        cache.fetched()
    assert not cache.is_fetched()
    (cache.prefix() / "lib").mkdir(parents=True, exist_ok=True)
    (cache.prefix() / "lib" / "torn").touch()
    package.write_bytes(whole)
    assert sorted(path.name for path in (cache.fetched() / "lib").iterdir()) == ["caffe", "helper"]


def test_of_several_processes_at_once_one_fetches(channel):
    code = f"from caffepg.backend.install import cache; cache.pins = lambda: {PINS};"
    code += "assert (cache.fetched() / 'lib/helper').exists()"
    processes = [start(sys.executable, "-c", code) for _ in range(3)]
    errors = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0] * 3
    assert errors.count("downloading") == 1


def test_without_a_network(channel, monkeypatch):
    with socket.socket() as silent:  # This reserves a port on which nothing listens.
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setenv("CAFFEPG_CHANNEL", f"http://127.0.0.1:{silent.getsockname()[1]}/c")
        with refused("cannot fetch Caffe", "needs the network"):
            cache.fetched()


def test_a_channel_that_lacks_a_pin(channel, monkeypatch):
    monkeypatch.setattr(cache, "pins", lambda: ["caffe=1.0=z_9"])
    with refused("has no caffe=1.0=z_9"):
        cache.fetched()


@pytest.mark.parametrize(
    "module, name, value, cause",
    [
        (shutil, "disk_usage", SimpleNamespace(free=10**8), "0.1 GB are free.*CAFFEPG_CACHE"),
        (platform, "machine", "aarch64", "x86-64 Linux.*aarch64"),
        (platform, "system", "Darwin", "x86-64 Linux.*Darwin"),
        (platform, "libc_ver", ("glibc", "2.12"), "glibc 2.17 or later.*2.12"),
        (platform, "libc_ver", ("", ""), "another C library"),
    ],
    ids=str,
)
def test_an_unsuitable_machine_is_refused(channel, monkeypatch, module, name, value, cause):
    monkeypatch.setattr(module, name, lambda *_: value)
    with refused(cause):
        cache.fetched()
    assert not cache.prefix().exists()


def test_a_cache_that_cannot_be_written(channel, monkeypatch):
    monkeypatch.setenv("CAFFEPG_CACHE", "/dev/null/cache")
    with refused("cannot write", "CAFFEPG_CACHE"):
        cache.fetched()


def test_a_libcaffe_that_does_not_load(channel, monkeypatch):
    with refused("cannot load Caffe", "delete"):
        libcaffe.Libcaffe(cache.fetched())

    def too_old(path):
        raise OSError("libstdc++.so.6: version `GLIBCXX_3.4.29' not found")

    monkeypatch.setattr(libcaffe.ctypes, "PyDLL", too_old)
    with refused("too old", "LD_PRELOAD"):
        libcaffe.Libcaffe(cache.fetched())


def test_setup_adds_caffe_to_an_environment_that_has_all_the_other_pins(channel, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(Path("env").resolve()))
    cache.complete_pycaffe_environment()
    assert not Path("env").exists()
    shell(sys.executable, Path(cache.__file__).with_name("fetch.py"), "env", "downloads", PINS[1])
    cache.complete_pycaffe_environment()
    assert sorted(path.name for path in Path("env/lib").iterdir()) == ["caffe", "helper"]
    assert len(list(Path("env/conda-meta").glob("*.json"))) == 2


def test_neither_help_nor_version_fetches(channel):
    for flag in ("--version", "--help"):
        shell(*CAFFEPG, flag)
    assert not Path("my cache").exists()
