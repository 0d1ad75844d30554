# One image with the analyzer, the agent and the NCCL plugin, installed from the Debian packages.
# From the root of the repository: docker build -f deploy/Dockerfile -t laggard .

FROM rust:1.95-bookworm AS build
# The build fetches Zig from PyPI. Training jobs load this image's plugin, and may have an old glibc.
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv
WORKDIR /src
COPY . .
# A folder of the build context with programs that are already built, to compile nothing.
ARG LAGGARD_BIN
RUN deploy/debian/build /packages

FROM debian:bookworm-slim
# A fixed number lets Kubernetes check that the user is not root.
RUN --mount=from=build,source=/packages,target=/packages \
    groupadd --gid 10001 laggard \
    && useradd --uid 10001 --gid laggard --home-dir /nonexistent --shell /usr/sbin/nologin laggard \
    && apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates /packages/*.deb \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o laggard -g laggard -m 700 /var/lib/laggard
# Asks NVIDIA's container runtime for NVML.
ENV NVIDIA_DRIVER_CAPABILITIES=utility
USER 10001:10001
EXPOSE 9470 9471
ENTRYPOINT ["laggard"]
CMD ["serve", "--config", "/etc/laggard/laggard.toml", "--listen", "0.0.0.0:9470"]
