# For an x86-64 workstation. UNTESTED: this file has never been built or run.
# CUDA and TensorRT come as wheels, so the host needs only its driver and the NVIDIA Container Toolkit.
#
#   docker build -f docker/workstation.Dockerfile -t hanet-edge .
#   docker run --rm --gpus all -v "$PWD:/data" hanet-edge doctor --self-test
#
# For the CPU alone, add --build-arg EXTRAS=dicom, and leave out --gpus.
FROM python:3.12-slim
ARG EXTRAS=export,dicom,tensorrt-cu13

COPY . /opt/hanet/source
RUN pip install --no-cache-dir "/opt/hanet/source[${EXTRAS}]"

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /data
ENTRYPOINT ["hanet"]
