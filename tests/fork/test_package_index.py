# SPDX-License-Identifier: Apache-2.0
"""Downloads follow pip's configuration, here to an index on loopback."""

import base64
import os
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tools.fork import package_index, pip_settings
from tools.fork.project import BuildError

WHEEL = "vllm-1.0-cp38-abi3-manylinux_2_28_s390x.whl"  # For another machine.


@pytest.fixture(autouse=True)
def no_configuration(monkeypatch):
    for name in list(os.environ):
        if name.startswith("PIP_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setattr("time.sleep", lambda seconds: None)


@pytest.fixture
def index(tmp_path):
    """Wants a password, always hangs up under /down, and at first on the wheel."""
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / WHEEL).write_text("wheel")
    hang_ups = [f"/vllm/{WHEEL}"]

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            login = base64.b64encode(b"user:secret").decode()
            if self.headers["Authorization"] != f"Basic {login}":
                self.send_error(401)
            elif self.path in hang_ups:
                hang_ups.clear()
            elif not self.path.startswith("/down"):
                super().do_GET()

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://user:secret@127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_survives_bad_sources_and_a_hang_up(index, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "absent"))
    monkeypatch.setenv("PIP_INDEX_URL", f"{index}/down")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", index)
    package_index.download(WHEEL, tmp_path)
    assert (tmp_path / WHEEL).read_text() == "wheel"


def test_a_failure_names_the_index_without_its_password(index, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", f"{index}/down")
    with pytest.raises(BuildError, match="/down: Server disconnected") as raised:
        package_index.download(WHEEL, tmp_path)
    assert "secret" not in str(raised.value)


def test_no_index_leaves_the_index_out(index, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", index)
    monkeypatch.setenv("PIP_NO_INDEX", "yes")
    with pytest.raises(BuildError, match=f"does not offer {WHEEL}"):
        package_index.download(WHEEL, tmp_path)


def test_the_most_specific_setting_wins(tmp_path, monkeypatch):
    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    def read():
        return [pip_settings.read()[name] for name in ("a", "b", "c-c", "timeout")]

    write("system/pip/pip.conf", "[global]\na=system\nb=system\n[install]\nc_c=install")
    write("user/pip/pip.conf", "[global]\nb=user\nc-c=user\ntimeout=1")
    write("chosen.conf", "[global]\na=chosen")
    monkeypatch.delenv("PIP_CONFIG_FILE")
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "system"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user"))
    monkeypatch.setenv("PIP_DEFAULT_TIMEOUT", "2")
    assert read() == ["system", "user", "install", "2"]
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "chosen.conf"))
    assert read() == ["chosen", "system", "install", "2"]
