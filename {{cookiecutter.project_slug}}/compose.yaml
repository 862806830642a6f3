services:
  service:
    build: .
    env_file: .env # It must set APP_API_KEYS.
    environment:
      APP_HOST: 0.0.0.0
      APP_PORT: "8000"
      # [storage:start]
      APP_DATABASE_URL: postgresql://postgres@database/postgres
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    depends_on:
      database: { condition: service_healthy }
      # [storage:end]
    ports: ["127.0.0.1:8000:8000"]
    read_only: true
    # [agent only] volumes: ["state:/state"]
    # Longer than delay + drain + cleanup + 1 s. The default, 10 s, would cut the drain short.
    stop_grace_period: 30s
  # [storage:start]
  database:
    image: postgres:17
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1]
      interval: 2s
      retries: 30
volumes:
  database:
  # [storage:end]
# [agent only] volumes:
# [agent only]   state:
