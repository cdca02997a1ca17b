"""Tests the first installation of Caffe, against a local channel with two tiny packages."""

import base64
import ctypes
import hashlib
import http.server
import io
import json
import platform
import shutil
import socket
import sys
import tarfile
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from caffepg.backend import runtime
from caffepg.backend.binding import libcaffe
from caffepg.backend.install import cache, compiler
from tests.helpers import CAFFEPG, ENVIRON, ROOT, refused, shell, start, written

REAL_PINS = cache.pins()
PINS = ["caffe=1.0=a_0", "helper=2=b_1"]


def add_package(folder, pin, content=None):
    """Write a package with one file, and return its entry for an index."""
    name, version, build = pin.split("=")
    record = {"name": name, "version": version, "build": build, "build_number": 0}
    record.update(subdir="linux-64", depends=["unsolvable"])
    paths = {"paths_version": 1, "paths": [{"_path": f"lib/{name}", "path_type": "hardlink"}]}
    contents = {
        "info/index.json": record,
        "info/paths.json": paths,
        f"lib/{name}": content or version,
    }
    file = folder / f"{name}-{version}-{build}.tar.bz2"
    with tarfile.open(file, "w:bz2") as archive:
        for member, value in contents.items():
            data, header = json.dumps(value).encode(), tarfile.TarInfo(member)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    data = file.read_bytes()
    return file.name, {**record, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


@pytest.fixture
def channel(tmp_path, monkeypatch):
    folder = tmp_path / "channel" / "linux-64"
    folder.mkdir(parents=True)
    index = {"packages": dict(add_package(folder, p) for p in [*PINS, "helper=3=b_1", "more=1=c"])}
    monkeypatch.setattr(cache, "INDEX", written(json.dumps(index), "repodata.json"))
    places = {"CAFFEPG_CHANNEL": (tmp_path / "channel").as_uri(), "CAFFEPG_CACHE": "my cache"}
    for name, value in places.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setitem(ENVIRON, name, value)
    monkeypatch.setattr(cache, "pins", lambda: PINS)
    return tmp_path / "channel"


class Mirror(http.server.BaseHTTPRequestHandler):
    """Serves packages to one login, and answers 403 for anything else, as a bucket does."""

    def do_GET(self):
        file = Path(self.path.replace("/t/secret-token/", ""))
        login = base64.b64encode(b"me:secret@word").decode()
        mishap = self.server.mishaps.pop(file.name, None)
        if not file.is_file() or self.headers["Authorization"] != f"Basic {login}":
            self.send_error(403)
        elif mishap == "503":
            self.send_error(503)
        elif mishap != "no answer":
            data = file.read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[:100] if mishap == "half an answer" else data)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(channel, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.mishaps = {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        place = f"127.0.0.1:{server.server_port}/t/secret-token/channel"
        monkeypatch.setenv("CAFFEPG_CHANNEL", f"http://me:secret%40word@{place}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.shutdown()


def test_the_pins_are_those_of_environment_yml():
    text = (ROOT / "environment.yml").read_text()
    assert REAL_PINS[0].startswith("caffe=") and len(REAL_PINS) > 40
    assert all(f" {pin}\n" in text for pin in REAL_PINS)
    records = [r for part in json.loads(cache.INDEX.read_text()).values() for r in part.values()]
    hashed = {"{name}={version}={build}".format(**r) for r in records if len(r["sha256"]) == 64}
    assert hashed == {*REAL_PINS, "micromamba=2.9.0=0"}  # scripts/run may fetch the last one.


@pytest.mark.parametrize(
    "value, expected", [("/all", "/all"), ("all", "/home/a/.cache"), ("", "/home/a/.cache")]
)
def test_only_an_absolute_xdg_cache_home_counts(monkeypatch, value, expected):
    monkeypatch.delenv("CAFFEPG_CACHE", raising=False)
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.setenv("XDG_CACHE_HOME", value)
    assert cache.root() == Path(expected, "caffepg")


def test_caffe_is_fetched_once_with_a_notice_and_needs_no_channel_afterwards(channel, capfd):
    own = written("mine", "my cache/downloads/thesis.txt")
    prefix = cache.fetched()
    assert own.read_text() == "mine"
    assert {path.name for path in prefix.parent.iterdir()} == {"downloads", "lock", prefix.name}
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
    code += f"cache.INDEX = {str(cache.INDEX)!r};"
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


def test_a_private_mirror_that_fails_once_for_each_package(mirror, channel, monkeypatch, capfd):
    pins = [*PINS, "more=1=c"]
    monkeypatch.setattr(cache, "pins", lambda: pins)
    names = [f"{pin.replace('=', '-')}.tar.bz2" for pin in pins]
    mirror.mishaps.update(zip(names, ["503", "no answer", "half an answer"]))
    assert len(list((cache.fetched() / "lib").iterdir())) == 3 and not mirror.mishaps
    assert "secret" not in "".join(capfd.readouterr())
    records = [path.read_text() for path in cache.prefix().glob("conda-meta/*.json")]
    assert len(records) == 3 and "me:secret" not in "".join(records)


def test_a_mirror_that_lacks_a_package_is_named_without_its_credentials(mirror, channel, capfd):
    (channel / "linux-64" / "helper-2-b_1.tar.bz2").unlink()
    with refused("helper-2-b_1", "403", "127.0.0.1") as error:
        cache.fetched()
    assert "secret" not in str(error.value) + "".join(capfd.readouterr())


def test_a_channel_that_is_no_url_is_not_repeated(channel, monkeypatch, capfd):
    monkeypatch.setenv("CAFFEPG_CHANNEL", "me:secret@127.0.0.1/channel")
    with refused("not a valid URL") as error:
        cache.fetched()
    assert "secret" not in str(error.value) + "".join(capfd.readouterr())


@pytest.mark.binding  # Python 3.8 has an older rattler.
@pytest.mark.parametrize("source", ["channel", "mirror"])
def test_a_package_with_other_contents_is_not_installed(request, channel, source):
    request.getfixturevalue(source)
    add_package(channel / "linux-64", PINS[1], content="other")
    with refused("helper-2-b_1", "(?i:sha-?256|hash)"):
        cache.fetched()
    assert not cache.is_fetched() and not (cache.prefix() / "lib/helper").exists()


def test_a_pin_without_a_hash(channel, monkeypatch):
    monkeypatch.setattr(cache, "pins", lambda: ["caffe=1.0=z_9"])
    with refused("has no SHA-256 for caffe=1.0=z_9"):
        cache.fetched()


def test_the_compiler_works_in_a_path_with_a_space():
    """The compiler's files are copied or linked, and its specs rewritten, as by an installer."""
    home, moved = runtime.caffe().home, Path("my cache").resolve()
    (driver,), (specs,) = home.glob("bin/*-linux-gnu-g++"), home.glob("lib/gcc/*/*/specs")
    for copied in (driver, specs):
        for folder in reversed(copied.relative_to(home).parents):
            (moved / folder).mkdir(exist_ok=True)
    shutil.copy(driver, moved / "bin")
    written(specs.read_text().replace(str(home), str(moved)), moved / specs.relative_to(home))
    for folder in [moved, *filter(Path.is_dir, list(moved.rglob("*")))]:
        for path in (home / folder.relative_to(moved)).iterdir():
            if path.name != "var" and not (folder / path.name).exists():
                (folder / path.name).symlink_to(path)
    source = written('extern "C" int f() { try { throw 7; } catch (int n) { return n; } }', "f.cpp")
    library = compiler.compiled(source, "a test", moved / "lib/libcaffe.so", moved)
    assert ctypes.CDLL(str(library)).f() == 7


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


def test_a_path_in_which_the_compiler_would_fail_is_refused_at_once(channel, monkeypatch):
    monkeypatch.setenv("CAFFEPG_CACHE", "100%")
    with refused("'%'", "CAFFEPG_CACHE"):
        cache.fetched()
    assert not Path("100%").exists()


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
    fetch = Path(cache.__file__).with_name("fetch.py")
    shell(sys.executable, fetch, "env", "downloads", cache.INDEX, PINS[1])
    cache.complete_pycaffe_environment()
    assert sorted(path.name for path in Path("env/lib").iterdir()) == ["caffe", "helper"]
    assert len(list(Path("env/conda-meta").glob("*.json"))) == 2


def test_neither_help_nor_version_fetches(channel):
    for flag in ("--version", "--help"):
        shell(*CAFFEPG, flag)
    assert not Path("my cache").exists()
