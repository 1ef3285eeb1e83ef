# Enterprise Gateway's image with the library and its kernelspecs added. Build it from the repository's root.
ARG GATEWAY_IMAGE=elyra/enterprise-gateway:3.3.0

FROM $GATEWAY_IMAGE
USER root
COPY pyproject.toml README.md LICENSE /tmp/src/
COPY eg_proxies /tmp/src/eg_proxies
COPY kernelspecs /tmp/src/kernelspecs
# "object-storage" adds what a save_location in S3, GCS or Azure needs.
ARG EXTRAS=""
# The constraints fail the build before one of the gateway's own packages is replaced.
RUN pip list --format=freeze \
      | grep -iE '^(jupyter.(enterprise.gateway|client|server)|kubernetes|pyzmq|tornado)==' >/tmp/src/pinned.txt \
 && pip install --no-cache-dir --constraint /tmp/src/pinned.txt "/tmp/src${EXTRAS:+[$EXTRAS]}" \
 && rm -rf /tmp/src
# The chart passes no options to the gateway, so a config file names our kernel manager.
COPY etc/images/jupyter_enterprise_gateway_config.json /usr/local/etc/jupyter/
# The chart mounts its one volume over /usr/local/share/jupyter/kernels, so the kernelspecs move out of its way.
ENV JUPYTER_PATH=/opt/eg-proxies/share/jupyter
COPY etc/images/install-kernelspecs /tmp/
# Options of `eg-proxies install` for python_managed, such as "--image my-team/kernel:1 --memory-limit 4Gi".
ARG INSTALL_OPTIONS=""
RUN sh /tmp/install-kernelspecs $INSTALL_OPTIONS \
 && rm /tmp/install-kernelspecs \
 && chmod -R a+rX /usr/local/etc/jupyter /opt/eg-proxies
USER jovyan
