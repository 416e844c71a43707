"""The package as users get it: from a wheel or a git URL, outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CONVERT = """
import sys, onnx.parser, torch, bridge, bridge.frontends.onnx
assert bridge.frontends.onnx.__file__.startswith(sys.argv[1])
text = '<ir_version: 8, opset_import: ["" : 18]> g (float[n] x) => (float[n] y) { y = Relu(x) }'
print(bridge.to_torch(onnx.parser.parse_model(text))(torch.tensor([-1.0, 2.0])).tolist())
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("route", ["wheel without symlinks", "git"])
def test_only_bridge_is_installed_whole_and_it_converts(tmp_path, route):
    source, target = tmp_path / "source", tmp_path / "site"
    for folder in ("bridge", "frontends", "triton_kernels"):
        shutil.copytree(
            ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    modules = {path.relative_to(source) for path in source.rglob("*.py")}
    if route == "git":
        for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *step, cwd=source)
        requirement = f"git+{source.as_uri()}"
    else:
        for link in ("frontends", "triton_kernels"):  # as git leaves them where it cannot make links
            (source / "bridge" / link).unlink()
            (source / "bridge" / link).write_text(f"../{link}")
        run(sys.executable, "-m", "build", "--no-isolation", source)
        (requirement,) = source.glob("dist/*.whl")
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
        "--target",
        target,
        requirement,
    )

    installed = {path.relative_to(target) for path in target.rglob("*.py")}
    assert installed == {path if path.parts[0] == "bridge" else "bridge" / path for path in modules}
    assert run(sys.executable, "-c", CONVERT, target, cwd=target) == "[0.0, 2.0]\n"
