# The stock chart's `kernelspecs.image`: the gateway image's kernelspecs, ours, and the library.
# Build it from the repository's root.

# The image that the gateway runs. The library is installed against its Python and its packages.
ARG GATEWAY_IMAGE=elyra/enterprise-gateway:3.3.0
# The chart runs `cp` as the container's arguments, so this image must hold it and have no ENTRYPOINT.
ARG BASE_IMAGE=busybox:1.37

FROM $GATEWAY_IMAGE AS build
USER root
COPY pyproject.toml README.md LICENSE /src/
COPY eg_proxies /src/eg_proxies
COPY kernelspecs /src/kernelspecs
# "object-storage" adds what a save_location in S3, GCS or Azure needs.
ARG EXTRAS=""
# _lib comes first on the gateway's path. Unlike --target, --prefix leaves out what the image already
# satisfies, and the constraints fail the build before one of the gateway's own packages is shadowed.
RUN pip list --format=freeze \
      | grep -iE '^(jupyter.(enterprise.gateway|client|server)|kubernetes|pyzmq|tornado)==' >/tmp/pinned.txt \
 && pip install --no-cache-dir --no-warn-script-location --constraint /tmp/pinned.txt --prefix /tmp/added \
      "/src${EXTRAS:+[$EXTRAS]}" \
 && cp -r /usr/local/share/jupyter/kernels /kernels \
 && cp -r /tmp/added/lib/python3*/site-packages /kernels/_lib \
 && cp -r /tmp/added/bin /kernels/_bin
COPY etc/images/jupyter_enterprise_gateway_config.json /kernels/_config/
# Options of `eg-proxies install` for python_managed, such as "--image my-team/kernel:1 --memory-limit 4Gi".
ARG INSTALL_OPTIONS=""
RUN export PYTHONPATH=/kernels/_lib \
 && /kernels/_bin/eg-proxies install --prefix /tmp/ours --all \
 && /kernels/_bin/eg-proxies install --prefix /tmp/ours $INSTALL_OPTIONS \
 && cp -r /tmp/ours/share/jupyter/kernels/* /kernels \
 && chmod -R a+rX /kernels

FROM $BASE_IMAGE
COPY --from=build /kernels /kernels
USER 1000:100
