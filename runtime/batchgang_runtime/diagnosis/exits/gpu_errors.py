"""What CUDA, NVML and the driver say of a GPU that has failed, or that may have."""

# As AWS's node monitoring agent for EKS has them, less 109, which NVIDIA puts down to programs.
SERIOUS_XIDS = (
    *(46, 48, 54, 62, 63, 64, 74, 79, 95, 110),
    *(119, 120, 136, 140, 142, 143, 151, 155, 156, 158),
)
DISPUTED_XIDS = (109,)

HARDWARE_FIX = "That is the hardware's fault, not the script's. Run the job again, on other hosts."

# Each is a pattern, a cause and a fix.
GPU_ERRORS = {
    "gpu-fault": (
        # Only in an error's own line: a script may say that it has looked for these.
        r"^(?!.*CalledProcessError).*(Error|Exception|error: |NVRM: |Cuda failure|NCCL WARN).*"
        r"(uncorrectable (ECC|NVLink) error|(ECC|NVLINK)_UNCORRECTABLE"
        r"|fallen off the bus|GPU is lost|GPU requires reset"
        rf"|\bXid( \(PCI:[^)]*\))?:? ({'|'.join(map(str, SERIOUS_XIDS))})\b)"
        r"|^(\S+: )?Unable to determine the device handle for (GPU|gpu)",
        "a GPU has failed",
        HARDWARE_FIX,
    ),
    "gpu-or-kernel": (
        r"Invalid access of peer GPU memory over nvlink|unspecified launch failure"
        r"|an illegal (memory access|instruction) was encountered|CUDA error: misaligned address"
        r"|CUDA (error: )?unknown error|the launch timed out and was terminated"
        r"|CU(BLAS|DNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)",
        "either a faulty kernel or faulty hardware",
        "If it comes at the same step on other hosts, it is the script or a library: "
        "CUDA_LAUNCH_BLOCKING=1 shows the line. If it stays with one host, it is the GPU.",
    ),
}
HARDWARE = ("gpu-fault",)
MAY_BE_HARDWARE = ("gpu-or-kernel", "busy-gpu", "no-gpu")
