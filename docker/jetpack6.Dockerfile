# For a Jetson Orin on JetPack 6.1 or 6.2. UNTESTED: this file has never been built or run.
#
#   docker build -f docker/jetpack6.Dockerfile -t hanet-edge .
#   docker run --rm --runtime nvidia -v "$PWD:/data" hanet-edge doctor --self-test
FROM nvcr.io/nvidia/l4t-jetpack:r36.4.0

RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv python3-libnvinfer \
    && rm -rf /var/lib/apt/lists/*

# TensorRT cannot be imported while the image is built: it needs libraries that --runtime nvidia mounts.
COPY . /opt/hanet/source
RUN python3 -m venv --system-site-packages /opt/hanet/.venv \
    && /opt/hanet/.venv/bin/pip install --no-cache-dir --upgrade pip \
    && /opt/hanet/.venv/bin/pip install --no-cache-dir '/opt/hanet/source[jetpack6,dicom]'

WORKDIR /data
ENTRYPOINT ["/opt/hanet/.venv/bin/hanet"]
