# From the repository's root: docker build -f deploy/container/Dockerfile -t plait .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN cargo build --release --locked --package plait

FROM debian:bookworm-slim
# What `plait doctor` looks at the host with.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ethtool iproute2 nftables \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/plait /usr/bin/plait
COPY deploy/container/entrypoint /usr/local/bin/entrypoint
ENV PLAIT_DIR=/var/lib/plait
VOLUME /var/lib/plait
# Not `--wait`, which would call the site unwell whenever a peer is away.
HEALTHCHECK CMD ["plait", "status"]
ENTRYPOINT ["/usr/local/bin/entrypoint"]
CMD ["up"]
