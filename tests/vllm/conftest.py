"""vLLM reads these settings when it is imported, and its processes inherit them."""

import os

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    # Spinning threads make a busy machine many times slower.
    OMP_WAIT_POLICY="PASSIVE",
    # Even an eager engine compiles a few helpers, which takes longer than all that it runs.
    TORCHDYNAMO_DISABLE="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    # An engine runs in the test's own process, unless the test says otherwise.
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)
