# Build from the repository's root: docker build -f deploy/Dockerfile -t gatelatch .
FROM python:3.15-slim-trixie AS build
COPY . /source
RUN python -m venv /opt/gatelatch \
    && /opt/gatelatch/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM python:3.15-slim-trixie
# `gatelatch backup` and `gatelatch restore` use pg_dump and pg_restore.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends postgresql-client \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /var/lib/gatelatch gatelatch
COPY --from=build /opt/gatelatch /opt/gatelatch
ENV PATH=/opt/gatelatch/bin:$PATH \
    GATELATCH_AUTH__LISTEN=0.0.0.0:8400 \
    GATELATCH_RESOURCE__LISTEN=0.0.0.0:8401
USER 10001:10001
WORKDIR /var/lib/gatelatch
VOLUME /var/lib/gatelatch
EXPOSE 8400 8401
ENTRYPOINT ["gatelatch"]
CMD ["serve"]
