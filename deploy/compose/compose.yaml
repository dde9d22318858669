# A local stack, without TLS, reachable from this machine alone. Run ./setup once, then `docker compose up`.
name: rulebound

x-service: &service
  image: rulebound:0.1.0
  user: ${OWNER:?run ./setup first}
  read_only: true
  cap_drop: [ALL]
  stop_grace_period: 65s
  depends_on:
    postgres: {condition: service_healthy}

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run ./setup first}
    ports: ["127.0.0.1:5432:5432"]
    volumes:
      - postgres:/var/lib/postgresql
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1]
      interval: 2s
      retries: 30

  compiler:
    <<: *service
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    command: [rulebound-compiler, --config, /etc/rulebound/rulebound.toml]
    ports: ["127.0.0.1:7411:7411"]
    volumes: ["./local/compiler:/etc/rulebound:ro"]

  runner:
    <<: *service
    pull_policy: never
    command: [rulebound-runner, --config, /etc/rulebound/rulebound.toml]
    ports: ["127.0.0.1:7412:7412"]
    # A directory of the host, because a named volume would belong to root.
    volumes: ["./local/runner:/etc/rulebound:ro", "./local/spill:/var/spill"]
    # 1.5 times the default `runner.memory_limit_mb`.
    mem_reservation: 1536m
    mem_limit: 1536m

volumes:
  postgres:
