"""A wheel, and a git URL, each give a working `mirjax generate` and `mirjax serve` where there is no torch."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.engines import SMALL, greedy
from support.serving import ask, serve_command

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


def environment(**variables):
    """With no way to import from the checkout."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables


def run(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done


def find_python(version):
    """The interpreter of that version, or with "newest" that of the latest after 3.11 that is installed."""
    if version == "newest":
        return next(filter(None, (find_python(f"3.{minor}") for minor in range(20, 11, -1))), None)
    pyenv = Path(os.environ.get("PYENV_ROOT") or "~/.pyenv").expanduser()
    for path in filter(None, (shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python"))):
        if subprocess.run([path, "-V"], capture_output=True).returncode == 0:  # pyenv's stand-in may fail.
            return path
    return None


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
@pytest.mark.parametrize("version", ["3.11", "newest"])
def test_a_new_environment_generates_and_serves(tiny, llm, repository, wheel, tmp_path, version, origin):
    # Python 3.11's pip takes a git URL after a package's name only if it has a host.
    programs, url = (
        tmp_path / "venv" / "bin",
        wheel.as_uri() if origin == "wheel" else f"git+file://localhost{repository}",
    )
    python = find_python(version) or pytest.skip(f"there is no such Python: {version}")
    run(python, "-m", "venv", programs.parent, cwd=tmp_path)
    run(programs / "pip", "install", "--no-compile", f"mirjax @ {url}", cwd=tmp_path)
    assert not list(programs.parent.glob("lib/*/site-packages/torch"))

    model = [f"--model={tiny}", *(f"--config.{name}={value}" for name, value in SMALL.items())]
    flags = [*model, "--prompt=Hi", "--max_tokens=8", "--temperature=0", "--ignore_eos"]
    done = run(programs / "mirjax", "generate", *flags, cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path))
    assert (done.stdout, done.stderr) == (llm.generate("Hi", greedy())[0].text + "\n", "")
    if llm.config.attention == "native":
        assert list(tmp_path.glob("mirjax/native/*.so")), "the installed C++ sources did not compile"

    command, options = [programs / "mirjax", "serve", *model], {"cwd": tmp_path}
    options["env"] = environment(XDG_CACHE_HOME=str(tmp_path))
    assert "its serve extra" in subprocess.run(command, capture_output=True, text=True, **options).stderr
    run(programs / "pip", "install", "--no-compile", f"mirjax[serve] @ {url}", cwd=tmp_path)
    assert not list(programs.parent.glob("lib/*/site-packages/torch"))
    messages = [{"role": "user", "content": "Hi"}]
    with serve_command(*command, **options) as (process, address):
        request = {"messages": messages, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        (choice,) = ask(address, "/v1/chat/completions", request)[1]["choices"]
        assert choice["message"]["content"] == llm.chat(messages, greedy())[0].text
        process.terminate()
        assert (process.wait(120), process.stderr.read()) == (0, "")
    shutil.rmtree(programs.parent)  # pytest would keep the gigabyte.
