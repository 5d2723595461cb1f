FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/penstock /usr/local/bin/penstock
# The port and the volume of TGI's image, so that a compose file for it works unchanged.
ENV PORT=80 HF_HOME=/data
EXPOSE 80
ENTRYPOINT ["penstock"]
