# A gateway image with the library and its kernelspecs installed. Build it from the repository's root.
ARG GATEWAY_IMAGE=elyra/enterprise-gateway:3.3.0

FROM $GATEWAY_IMAGE
USER root
COPY pyproject.toml README.md LICENSE /tmp/src/
COPY eg_proxies /tmp/src/eg_proxies
COPY kernelspecs /tmp/src/kernelspecs
# "object-storage" adds what a save_location in S3, GCS or Azure needs.
ARG EXTRAS=""
RUN pip install --no-cache-dir "/tmp/src${EXTRAS:+[$EXTRAS]}" && rm -rf /tmp/src
COPY etc/images/jupyter_enterprise_gateway_config.json /usr/local/etc/jupyter/
# Options of `eg-proxies install` for python_managed, such as "--image my-team/kernel:1 --memory-limit 4Gi".
ARG INSTALL_OPTIONS=""
RUN eg-proxies install --prefix /usr/local --all \
 && eg-proxies install --prefix /usr/local $INSTALL_OPTIONS \
 && chmod -R a+rX /usr/local/etc/jupyter /usr/local/share/jupyter/kernels
USER jovyan
