# From the repository's root: docker build -f deploy/Dockerfile -t rulebound:0.1.0 .
FROM rust:1-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release -p rulebound -p rulebound-compiler -p rulebound-runner

FROM debian:trixie-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/rulebound /source/target/release/rulebound-compiler /source/target/release/rulebound-runner /usr/local/bin/
USER 65532:65532
CMD ["rulebound", "--help"]
