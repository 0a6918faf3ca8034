# SPDX-License-Identifier: Apache-2.0
"""Reaches the package index as pip is configured to: mirrors, credentials, proxy.

`pip download` cannot fetch an sdist without building its metadata, which for vLLM
installs several GB of CUDA. So this borrows pip's finder, in a process of its own
because pip does not support being imported beside setuptools.
"""

import json
import sys
from pathlib import Path
from typing import Any

from .project import ROOT
from .shell import run


def download(filename: str, directory: Path) -> None:
    """Saves one file of the `vllm` project in `directory`."""
    run(sys.executable, "-m", __name__, filename, directory, cwd=ROOT)


def uv_environment() -> dict[str, str]:
    """pip's settings as variables for uv, which does not read pip's files."""
    return json.loads(run(sys.executable, "-m", __name__, cwd=ROOT, quiet=True))


def _pip_command() -> tuple[Any, Any]:
    from pip._internal.commands import create_command

    command = create_command("install")
    options, _ = command.parse_args([])
    return command, options


def _uv_environment() -> dict[str, str]:
    _, options = _pip_command()
    settings = {
        "UV_DEFAULT_INDEX": options.index_url,
        "UV_EXTRA_INDEX_URL": " ".join(options.extra_index_urls),
        "UV_FIND_LINKS": ",".join(options.find_links),
        "UV_INSECURE_HOST": " ".join(options.trusted_hosts),
        "UV_INDEX_STRATEGY": "unsafe-best-match",  # uv's name for what pip does
        "UV_HTTP_TIMEOUT": str(max(60, int(options.timeout))),
        "SSL_CERT_FILE": options.cert,
        "ALL_PROXY": options.proxy,
    }
    return {name: value for name, value in settings.items() if value}


def _download(filename: str, directory: Path) -> None:
    from pip._internal.models.target_python import TargetPython

    command, options = _pip_command()
    wheel_platform = filename.removesuffix(".whl").rpartition("-")[2]
    with command._build_session(options) as session:
        finder = command._build_package_finder(
            options, session, target_python=TargetPython(platforms=[wheel_platform])
        )
        links = [candidate.link for candidate in finder.find_all_candidates("vllm")]
        link = next((link for link in links if link.filename == filename), None)
        if link is None:
            sys.exit(f"pip's package index does not offer {filename}.")
        # Without "identity", a server may label a .tar.gz so that it gets unzipped.
        response = session.get(
            link.url_without_fragment,
            headers={"Accept-Encoding": "identity", "Cache-Control": "no-store"},
            stream=True,
        )
        response.raise_for_status()
        with (directory / filename).open("wb") as file:
            file.writelines(response.iter_content(1 << 20))


if __name__ == "__main__":
    if sys.argv[1:]:
        _download(sys.argv[1], Path(sys.argv[2]))
    else:
        print(json.dumps(_uv_environment()))
