# For a Jetson on JetPack 7, which runs the ordinary arm64 images. UNTESTED: this file has never been built or run.
# Choose the tag whose TensorRT and CUDA match the board's.
#
#   docker build -f docker/jetpack7.Dockerfile -t hanet-edge .
#   docker run --rm --runtime nvidia -v "$PWD:/data" hanet-edge doctor --self-test
ARG TAG=26.03-py3
FROM nvcr.io/nvidia/tensorrt:${TAG}

RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/hanet/source
RUN python3 -m venv --system-site-packages /opt/hanet/.venv \
    && /opt/hanet/.venv/bin/pip install --no-cache-dir --upgrade pip \
    && /opt/hanet/.venv/bin/pip install --no-cache-dir '/opt/hanet/source[jetpack7,dicom]'

WORKDIR /data
ENTRYPOINT ["/opt/hanet/.venv/bin/hanet"]
