# SPDX-License-Identifier: Apache-2.0
# The official vLLM image with the fork's CUDA wheel in place of upstream's.
# This file has not been built yet. See docs/reference/building.md.

# Keep the tag at the release in requirements/upstream.json.
ARG BASE_IMAGE=vllm/vllm-openai:v0.36.0

FROM ${BASE_IMAGE} AS wheel
WORKDIR /src
COPY . .
# The image has nvcc. This also checks the wheel against the official one.
RUN VLLM_TARGET_DEVICE=cuda python3 -m tools.fork wheel

FROM ${BASE_IMAGE}
# --no-deps keeps the versions of NCCL and the like that the image has chosen.
RUN --mount=type=bind,from=wheel,source=/src,target=/src \
    python3 -m pip install --no-cache-dir --no-deps /src/dist/vllm-*.whl \
        --requirement /src/requirements/runtime.in
ENV VLLM_DETERMINISTIC_SAMPLING=1
# The entry point is still `vllm serve`.
