"""Stands in for NVIDIA's library under the real `pynvml`, as on a node with faulty GPUs."""

import pynvml


def driver(gpus, failure=None):
    """The functions to replace. A GPU is its UUID, or `"handle"` or `"uuid"` for the call at which it is lost."""

    def unless(code, value=None):
        if code:
            raise pynvml.NVMLError(code)
        return value

    def lost_at(call, index, value):
        return unless(gpus[index] == call and pynvml.NVML_ERROR_GPU_IS_LOST, value)

    return {
        "nvmlInit": lambda: unless(failure),
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "1.2.3",
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": lambda index: lost_at("handle", index, index),
        "nvmlDeviceGetUUID": lambda index: lost_at("uuid", index, gpus[index]),
    }


def variables(folder, gpus, failure=None):
    """With these, a node's processes have that driver."""
    from .processes import PATH

    folder.mkdir()
    patch = f"import pynvml, tests.nvml; vars(pynvml).update(tests.nvml.driver({gpus}, {failure}))"
    (folder / "sitecustomize.py").write_text(patch)
    return {"PYTHONPATH": f"{folder}:{PATH}", "ROLLOUT_FAKE_GPUS": ""}
