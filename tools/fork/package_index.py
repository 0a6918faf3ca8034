# SPDX-License-Identifier: Apache-2.0
"""Reaches the package index as pip is configured to: mirrors, credentials, proxy.

`pip download` cannot fetch an sdist without building its metadata, which for vLLM
installs several GB of CUDA. So unearth finds and fetches the file.
"""

import os
import re
import shutil
import ssl
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import pip_settings
from .project import BuildError

if TYPE_CHECKING:
    from unearth import PackageFinder

_DEFAULTS = {"index-url": "https://pypi.org/simple", "retries": "5", "timeout": "15"}
_TRUE = ("1", "on", "t", "true", "y", "yes")


def download(filename: str, directory: Path) -> None:
    """Saves one file of the `vllm` project in `directory`."""
    # Late, because `make setup` runs this package to install them.
    from httpx2 import HTTPError
    from unearth import UnpackError

    settings = _settings()
    finders = _finders(settings)
    failures: dict[PackageFinder, Exception] = {}
    for attempt in range(int(settings["retries"]) + 1):
        time.sleep(attempt)
        failures = {}
        for finder in finders:
            try:
                if _download_from(finder, filename, directory):
                    return
            except (HTTPError, UnpackError) as error:
                (directory / filename).unlink(missing_ok=True)
                failures[finder] = error
        if not (finders := list(failures)):
            break
    causes = "".join(f"\n{f.sources[0]['url']}: {e}" for f, e in failures.items())
    causes = re.sub(r"//[^/\s]*@", "//****@", causes)
    raise BuildError(f"pip's package index does not offer {filename}.{causes}")


def uv_environment() -> dict[str, str]:
    """pip's settings as variables for uv, which does not read pip's files."""
    settings = _settings()
    variables = {
        "UV_DEFAULT_INDEX": settings["index-url"],
        "UV_EXTRA_INDEX_URL": " ".join(_values(settings, "extra-index-url")),
        "UV_FIND_LINKS": ",".join(_values(settings, "find-links")),
        "UV_INSECURE_HOST": " ".join(_values(settings, "trusted-host")),
        "UV_INDEX_STRATEGY": "unsafe-best-match",  # uv's name for what pip does
        "UV_HTTP_TIMEOUT": str(max(60, int(float(settings["timeout"])))),
        "SSL_CERT_FILE": settings.get("cert"),
        "ALL_PROXY": settings.get("proxy"),
    }
    return {name: value for name, value in variables.items() if value}


def _settings() -> dict[str, str]:
    return _DEFAULTS | pip_settings.read()


def _values(settings: dict[str, str], name: str) -> list[str]:
    return [os.path.expanduser(value) for value in settings.get(name, "").split()]


def _finders(settings: dict[str, str]) -> list["PackageFinder"]:
    """One for each source, so that one that is down does not hide the others."""
    from unearth import PackageFinder
    from unearth.auth import MultiDomainBasicAuth
    from unearth.fetchers import PyPIClient

    indexes = [settings["index-url"], *_values(settings, "extra-index-url")]
    if settings.get("no-index", "").lower() in _TRUE:
        indexes = []
    links = _values(settings, "find-links")
    links = [link for link in links if "://" in link or Path(link).exists()]
    bundle = settings.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE")
    session: Any = PyPIClient(
        trusted_hosts=_values(settings, "trusted-host"),
        verify=ssl.create_default_context(cafile=bundle) if bundle else True,
        cert=settings.get("client-cert"),
        proxy=settings.get("proxy"),
        timeout=float(settings["timeout"]),
        auth=MultiDomainBasicAuth(prompting=False, index_urls=indexes),
        follow_redirects=True,
        # Otherwise a server may label a .tar.gz so that it gets unzipped.
        headers={"Accept-Encoding": "identity"},
    )
    finder = partial(PackageFinder, session, ignore_compatibility=True)
    return [
        *(finder(find_links=[link]) for link in links),
        *(finder(index_urls=[index]) for index in indexes),
    ]


def _download_from(finder: "PackageFinder", filename: str, directory: Path) -> bool:
    from unearth.preparer import download_link

    for package in finder.find_all_packages("vllm", allow_yanked=True):
        if package.link.filename == filename:
            file = download_link(finder.session, package.link, directory)
            if package.link.is_file:
                shutil.copyfile(file, directory / filename)
            return True
    return False
