"""The wheel, a pip install from git, and the launcher's decisions."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers import ENVIRON, ROOT, shell, written

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def copy_of_the_project(*names):
    Path("project").mkdir()
    for name in names:
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, Path("project", name))
    return Path("project").resolve()


@pytest.mark.parametrize("route", ["wheel", "git"])
@pytest.mark.extended
def test_an_installed_package_trains_outside_the_checkout(route):
    project = copy_of_the_project("caffepg", "pyproject.toml", "README.md", "LICENSE", ".gitignore")
    if route == "wheel":
        shell(*PIP, "wheel", *OFFLINE, "-w", "dist", project)
        source = next(Path("dist").glob("*.whl"))
    else:
        for command in ("init -q", "add .", "-c user.name=t -c user.email=t commit -qm t"):
            shell("git", *command.split(), cwd=project)
        source = f"git+{project.as_uri()}"
    shell(*PIP, "install", *OFFLINE, "--target", "site", source)
    shutil.rmtree(project)

    environ = {**ENVIRON, "PYTHONPATH": str(Path("site").resolve())}
    where = "from caffepg.backend.prototxt import spec; print(spec.SHIPPED)"
    assert shell(sys.executable, "-c", where, env=environ).stdout.startswith(environ["PYTHONPATH"])
    command = "site/bin/caffepg train ppo CartPole-v1 --steps 1 --out run"
    result = shell(*command.split(), env=environ)
    assert "n_epochs: 20" in Path("run/config.yaml").read_text()
    assert "slower" not in result.stderr


# A conda that builds an empty environment, and logs what it was asked.
CONDA = """#!/bin/bash
echo "$1" >>"$LOG"
case $1 in
  create) mkdir -p "$5"/{bin,conda-meta}
    printf '#!/bin/sh\\n' >"$5/bin/python"; chmod +x "$5/bin/python" ;;
  search) echo '{"caffe": [{"url": "file:///channel/caffe-1.0-py38h651ffd7_210.tar.bz2"}]}' ;;
  install) [[ -z $INTERRUPT && $6 == file:///channel/caffe-* ]] &&
    : >"$5/conda-meta/caffe-1.json" ;;
esac
"""


def test_the_launcher_builds_once_and_again_when_it_has_to(tmp_path):
    project = copy_of_the_project("scripts", "environment.yml")
    Path("tools").mkdir()
    needed = "bash cat chmod dirname env flock grep ls mkdir readlink rm sed sha256sum"
    for tool in needed.split():
        os.symlink(shutil.which(tool), f"tools/{tool}")
    log = written("", "log")

    def launch(status=0, **more):
        environ = {"PATH": str(tmp_path / "tools"), "LOG": str(log), **more}
        result = shell(project / "scripts/run", "ls", "-d", "tools", env=environ, status=status)
        assert status or result.stdout == "tools\n"
        return result.stderr, log.read_text().count("create")

    assert "micromamba, mamba, conda and python3" in launch(status=2)[0]
    written(CONDA, "tools/conda").chmod(0o755)
    assert launch(status=1, INTERRUPT="yes")[1] == 1
    assert launch()[1] == launch()[1] == 2
    pins = project / "environment.yml"
    pins.write_text(pins.read_text().replace("numpy=1.24", "numpy=1.23"))
    assert launch()[1] == 3
    assert "did not put there" in launch(status=2, CAFFEPG_ENV=str(project))[0]

    # The user's own files stay, in the place of a deleted environment and beside it.
    shutil.rmtree(project / ".conda/env")
    own = [written("mine", name) for name in ("project/.conda/env/notes", "a.stamp", "b.lock")]
    assert "did not put there" in launch(status=2)[0]
    assert "did not put there" in launch(status=2, CAFFEPG_ENV="a")[0]
    launch(CAFFEPG_ENV="b")
    assert [path.read_text() for path in own] == ["mine"] * 3
