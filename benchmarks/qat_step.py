"""What QAT costs over float, with the peers interleaved in one run: time of a step, of evaluation, and memory.

python benchmarks/qat_step.py [--device cuda] [--tools ...] [--models ...] [--channels-last]
"""

import argparse
import copy
import statistics
import time
import warnings

import qat_peers
import timm
import torch
import torch.nn.functional as F
import torchvision

import fxquant

CASES = {
    "mobilenet_v2": (32, 3, 64, 64),
    "resnet18": (16, 3, 224, 224),
    "resnet50": (8, 3, 160, 160),
    "efficientnet_b0": (16, 3, 128, 128),
    "deit_tiny_patch16_224": (8, 3, 224, 224),
}


def with_fxquant(model, x):
    return fxquant.calibrate(fxquant.prepare_by_platform(model, "tensorrt"), [x], progress=False)


def timed(function, device):
    start = time.perf_counter()
    function()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


class Job:
    def __init__(self, model, x, labels):
        self.model, self.x, self.labels = model, x, labels
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step(self):
        self.optimizer.zero_grad()
        F.cross_entropy(self.model(self.x), self.labels).backward()
        self.optimizer.step()

    @torch.no_grad()
    def evaluate(self):
        self.model(self.x)

    def memory(self):
        """The bytes saved for the backward pass, other than parameters, and the peak of a step."""
        saved, own = {}, {each.untyped_storage().data_ptr() for each in self.model.parameters()}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = self.model(self.x).sum()
        loss.backward()
        self.optimizer.zero_grad()
        with torch.profiler.profile(profile_memory=True) as profile:
            self.step()
        events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
        changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
        return sum(size for address, size in saved.items() if address not in own), torch.tensor(changes).cumsum(
            0
        ).max().item()


def calibration_cost(model, x):
    """Calibrating on 32 batches, over float passes on them."""
    prepared, batches = fxquant.prepare_by_platform(model.eval(), "tensorrt"), [x.roll(n, -1) for n in range(32)]
    with torch.no_grad():
        exact = timed(lambda: [model(each) for each in batches], x.device)
    return timed(lambda: fxquant.calibrate(prepared, batches, progress=False), x.device) / exact


def check_against_cpu(model, x):
    """Off the CPU: the same outputs as there, within a few rounding flips, and no wait for the device in a step."""
    with torch.no_grad():
        ours, there = model.eval()(x).cpu(), copy.deepcopy(model).cpu()(x.cpu())
    assert (ours - there).norm() < 0.2 * there.norm()
    torch.cuda.set_sync_debug_mode("error")
    model.train()(x).sum().backward()
    torch.cuda.set_sync_debug_mode("default")


def main():
    tools = {"float": lambda model, x: model, "fxquant": with_fxquant} | qat_peers.PEERS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tools", nargs="*", default=list(qat_peers.PEERS), choices=list(qat_peers.PEERS))
    parser.add_argument("--models", nargs="+", default=list(CASES)[:2], choices=list(CASES))
    parser.add_argument("--channels-last", action="store_true", help="put every tool's model in that layout by hand")
    parser.add_argument("--kernels", default="compiled", choices=["compiled", "eager"])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    fxquant.set_kernel_mode(args.kernels)
    layout = torch.channels_last if args.channels_last else torch.contiguous_format
    for name in args.models:
        torch.manual_seed(0)
        model = (timm.create_model if "deit" in name else torchvision.models.get_model)(name).to(args.device)
        x = torch.randn(CASES[name], device=args.device).contiguous(memory_format=layout)
        labels, jobs = torch.randint(1000, x.shape[:1], device=args.device), {}
        torch.optim.swa_utils.update_bn([x], model)
        for tool in ("float", "fxquant", *args.tools):
            jobs[tool] = Job(tools[tool](copy.deepcopy(model).to(memory_format=layout), x), x, labels)
        columns = []
        for action in (Job.step, Job.evaluate):
            for job in jobs.values():
                qat_peers.set_mode(job.model, action is Job.step)
            rounds = [
                {t: timed(lambda j=j, a=action: a(j), x.device) for t, j in jobs.items()}
                for _ in range(2 + args.rounds)
            ][2:]
            columns.append({tool: statistics.median(each[tool] / each["float"] for each in rounds) for tool in jobs})
            if action is Job.step:
                seconds, memory = (
                    statistics.median(each["float"] for each in rounds),
                    {t: j.memory() for t, j in jobs.items()},
                )
        print(
            f"\n{name} {'x'.join(map(str, x.shape))}, float step {1000 * seconds:.0f} ms: step, evaluation, saved, peak"
        )
        for tool in list(jobs)[1:]:
            ratios = [column[tool] for column in columns] + [
                a / b for a, b in zip(memory[tool], memory["float"], strict=True)
            ]
            print(f"| {tool} | {' | '.join(f'{each:.2f}' for each in ratios)} |", flush=True)
        print(f"Calibration takes {calibration_cost(model, x):.2f} float passes.")
        if x.is_cuda:
            check_against_cpu(jobs["fxquant"].model, x)


if __name__ == "__main__":
    main()
