"""A real nginx in front of some services."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from .service import accepts_connections, free_port
from .waiting import eventually

NGINX = shutil.which("nginx", path=f"{os.environ.get('PATH')}{os.pathsep}/usr/sbin")
needs_nginx = pytest.mark.skipif(NGINX is None, reason="nginx is not installed")
CONFIG = """
daemon off; pid nginx.pid; error_log stderr; events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream replicas { SERVERS keepalive 8; }
    server {
        listen 127.0.0.1:PORT;
        EXTRA
        keepalive_timeout 0;  # A reload drops idle clients, which is not the service's doing.
        location / {
            proxy_pass http://replicas;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_next_upstream off;  # No retry may hide a failure.
        }
    }
}
"""


@contextmanager
def nginx(folder, replicas, extra=""):
    """Yield its URL, and a function that makes it read `replicas` again."""
    port, is_secure = free_port(), "ssl_certificate" in extra

    def write_config():
        servers = "".join(f"server 127.0.0.1:{replica.port};" for replica in replicas)
        config = CONFIG.replace("SERVERS", servers).replace("EXTRA", extra)
        (folder / "conf").write_text(config.replace("PORT;", f"{port}{' ssl' * is_secure};"))

    def reload():
        old = set(psutil.Process(process.pid).children())
        write_config()
        process.send_signal(signal.SIGHUP)
        eventually(lambda: not old & set(psutil.Process(process.pid).children()))

    write_config()
    with subprocess.Popen([NGINX, "-e", "stderr", "-p", folder, "-c", "conf"]) as process:
        try:
            eventually(lambda: accepts_connections(port))
            yield f"http{'s' * is_secure}://127.0.0.1:{port}", reload
        finally:
            process.terminate()
