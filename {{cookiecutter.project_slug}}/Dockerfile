FROM python:3.13-slim AS build
# For example: --build-arg EXTRAS="--extra otel"
ARG EXTRAS=""
ENV UV_PROJECT_ENVIRONMENT=/opt/venv UV_COMPILE_BYTECODE=1
WORKDIR /build
RUN pip install --no-cache-dir uv
COPY pyproject.toml uv.lock* README.md ./
COPY src/my_service/__init__.py ./src/my_service/
RUN uv sync --no-dev --no-install-project $EXTRAS
COPY src ./src
RUN uv sync --no-dev --no-editable $EXTRAS
RUN uv pip install --python /opt/venv dumb-init

FROM python:3.13-slim
COPY --from=build /opt/venv /opt/venv
# On this address the service refuses to start without APP_API_KEYS or APP_AUTH=none.
ENV APP_HOST=0.0.0.0
# [agent only] # What must outlive the process, so that a repeated chat does not repeat its side effect.
# [agent only] ENV APP_STATE_DIR=/state
# [agent only] RUN install -d -o 10001 -g 10001 /state
USER 10001:10001
EXPOSE 8000
# PID 1 must collect orphaned processes, or they stay as zombies. It passes SIGTERM to the service.
ENTRYPOINT ["/opt/venv/bin/dumb-init", "--single-child", "--", "/opt/venv/bin/my-service"]
CMD ["serve"]
