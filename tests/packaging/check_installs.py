"""Each way of installing gives a package that works outside the checkout: `tox -e packaging`."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
import pathlib, numpy as np, hvdbind, hvdbind.numpy as hvd
hvd.init()
home = pathlib.Path(hvdbind.__file__).parent
summed = hvd.allreduce(np.array(hvd.rank() + 1), op=hvd.Sum)
print(f"{summed} {home} {(home / 'py.typed').exists()}")
"""


def python(*arguments, **options):
    subprocess.run([sys.executable, *arguments], check=True, timeout=300, **options)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--outdir", dist, ROOT)  # builds the wheel from the sdist
    (wheel,), (sdist,) = dist.glob("*-cp39-abi3-*.whl"), dist.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_install(sources, kind, tmp_path):
    if kind == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site, sources[kind])
    command = [site / "bin" / "hvdrun", "-np", "2", sys.executable, "-c", PROGRAM]
    output = subprocess.check_output(command, cwd=tmp_path, env={"PYTHONPATH": site}, timeout=60)
    assert output.decode().count(f":3 {site / 'hvdbind'} True") == 2
