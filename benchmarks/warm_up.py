"""The seconds that QAT of MobileNetV2 loses before it runs at full speed, with a cold and a warm compiler cache."""

import os
import statistics
import subprocess
import sys
import tempfile


def train():
    import qat_step
    import torch
    import torchvision

    x, labels = torch.randn(32, 3, 64, 64), torch.randint(1000, (32,))
    job = qat_step.Job(qat_step.calibrated(torchvision.models.mobilenet_v2(), x).train(), x, labels)
    times = [qat_step.timed(job.step, x.device) for _ in range(80)]
    steady = statistics.median(times[-10:])
    last_pause = max((n for n, each in enumerate(times) if each > 3 * steady), default=-1) + 1
    job.x, job.labels = torch.randn(20, 3, 96, 80), labels[:20]
    resized = qat_step.timed(job.step, x.device)
    lost = sum(times[:last_pause]) - last_pause * steady
    print(f"{lost:.1f} s lost by step {last_pause}; a step takes {steady:.2f} s, and {resized:.2f} s at a new size")


if __name__ == "__main__":
    if sys.argv[1:]:
        train()
    else:
        with tempfile.TemporaryDirectory() as cache:
            for state in ("cold", "warm"):
                print(state, end=": ", flush=True)
                subprocess.run(
                    [sys.executable, __file__, "train"], env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}, check=True
                )
