services:
  service:
    build: .
    env_file: .env # It must set APP_API_KEYS.
    environment:
      APP_HOST: 0.0.0.0
      APP_PORT: "8000"
    ports: ["127.0.0.1:8000:8000"]
    read_only: true
    # Longer than delay + drain + cleanup + 1 s. The default, 10 s, would cut the drain short.
    stop_grace_period: 30s
