"""Refuse a name that cannot become a package. cookiecutter then removes the folder."""

import json
import keyword
import re
import sys

# As JSON in a raw string, an answer cannot break out of it, whatever it holds.
SLUG = json.loads(r"""[{{ cookiecutter.project_slug | tojson }}]""")[0]

# The standard library of other supported Pythons, and folders of the project itself.
RESERVED = """
aifc annotationlib asynchat asyncore audioop cgi cgitb chunk compression crypt distutils imghdr imp
lib2to3 mailcap msilib nis nntplib ossaudiodev pipes smtpd sndhdr spwd sunau telnetlib test uu
xdrlib conftest deploy pip python python3 scripts setuptools src tests uv
"""
# Import and distribution names of what a project installs, directly or not.
DEPENDENCIES = """
aiohappyeyeballs aiohttp aiosignal aiosqlite alembic annotated_doc annotated_types anyio
ast_serialize attr attrs blockbuster certifi cffi charset_normalizer click colorama croniter
cryptography dateutil dbos dotenv execnet fastapi flake8_async forbiddenfruit frozenlist google
fastapi_cli httptools rich_toolkit shellingham typer websockets
googleapis_common_protos graphql graphql_core greenlet grimp h11 h2 harfile hatchling hpack httpcore
httpcore2 httpx httpx2 hypercorn hyperframe hypothesis hypothesis_graphql idna import_linter
importlinter iniconfig jiter jsonschema jsonschema_rs jsonschema_specifications jwt libcst librt
mako markdown_it markdown_it_py markupsafe mcp mcp_types mdurl multidict multipart mypy
mypy_extensions openai opentelemetry opentelemetry_api opentelemetry_exporter_http_transport
opentelemetry_exporter_otlp_common opentelemetry_exporter_otlp_proto_common
opentelemetry_exporter_otlp_proto_http opentelemetry_proto opentelemetry_sdk
opentelemetry_semantic_conventions outcome packaging pathspec pluggy priority prometheus_client
propcache protobuf psutil psycopg psycopg_binary py pycparser pydantic pydantic_core
pydantic_settings pygments pyjwt pyrate_limiter pytest pytest_xdist python_dateutil python_dotenv
python_multipart pyyaml referencing requests rich rpds rpds_py ruff schemathesis sniffio
sortedcontainers sqlalchemy sse_starlette starlette structlog respx trio trustme truststore
typing_extensions typing_inspection tzdata urllib3 uvicorn uvloop watchfiles werkzeug wsproto xdist
yaml yarl
anthropic distro docstring_parser genai_prices google_auth google_genai griffe json5 logfire_api
opentelemetry_propagator_b3 pyasn1 pydantic_ai pydantic_ai_slim pydantic_graph regex
tenacity tiktoken
"""


def objection(slug: str) -> str | None:
    package = slug.replace("-", "_")
    if not re.search("[A-Za-z0-9]", slug):
        return "it has no letters"
    if slug[0].isdigit():
        return "a package cannot start with a digit"
    if not re.fullmatch("[a-z][a-z0-9]*(-[a-z0-9]+)*", slug):
        return "it may hold only lower-case letters and digits, with single hyphens between"
    if len(slug) > 63:
        return "it is longer than the 63 characters that Kubernetes allows"
    if keyword.iskeyword(package):
        return "it is a Python keyword"
    if package in sys.stdlib_module_names or package in RESERVED.split():
        return "it would shadow the standard library, or a tool or folder of the project"
    if package in DEPENDENCIES.split():
        return "it would shadow a dependency"
    return None


if __name__ == "__main__" and (reason := objection(SLUG)):
    sys.exit(f"Cannot name a project {SLUG!a}: {reason}. Choose another name.")
