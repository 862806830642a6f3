import ssl
from contextlib import contextmanager

import trustme

from my_service.demo.server import PracticeUpstream


@contextmanager
def secure_upstream(scripts, folder):
    """Yield an HTTPS upstream, and the environment in which it is trusted."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    upstream = PracticeUpstream(scripts, context)
    with upstream.running():
        yield upstream, {"SSL_CERT_FILE": str(folder / "ca.pem")}
