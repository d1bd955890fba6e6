"""A wheel, and a git URL, each give a working `mirjax generate` in a new environment that has no torch."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.engines import SMALL, greedy

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


def run(*command, cwd, **variables):
    """With no way to import from the checkout."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT") or "~/.pyenv").expanduser()
    for path in filter(None, (shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python"))):
        if subprocess.run([path, "-V"], capture_output=True).returncode == 0:  # pyenv's stand-in may fail.
            return path
    pytest.skip(f"there is no Python {version}")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as it is now, with nothing that git ignores, such as an earlier build."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit --no-gpg-sign -m copy"):
        run("git", *words.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_has_every_file_of_both_packages_and_no_other(repository, wheel):
    sources = run("git", "ls-files", "mirjax", "kernels", cwd=repository).stdout.split()
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert shipped == {name.removeprefix("kernels/") for name in sources}


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.parametrize("version", ["3.11", "3.12"])
def test_a_new_environment_generates(tiny, llm, repository, wheel, tmp_path, version, origin):
    programs, target = tmp_path / "venv" / "bin", wheel if origin == "wheel" else f"git+{repository.as_uri()}"
    run(find_python(version), "-m", "venv", programs.parent, cwd=tmp_path)
    run(programs / "pip", "install", "--no-compile", target, cwd=tmp_path)
    assert not list(programs.parent.glob("lib/*/site-packages/torch"))

    flags = [f"--model={tiny}", "--prompt=Hi", "--max_tokens=8", "--temperature=0", "--ignore_eos"]
    flags += [f"--config.{name}={value}" for name, value in SMALL.items()]
    done = run(programs / "mirjax", "generate", *flags, cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path))
    assert (done.stdout, done.stderr) == (llm.generate("Hi", greedy())[0].text + "\n", "")
    if llm.config.attention == "native":
        assert list(tmp_path.glob("mirjax/native/*.so")), "the installed C++ sources did not compile"
    shutil.rmtree(programs.parent)  # pytest would keep the gigabyte.
